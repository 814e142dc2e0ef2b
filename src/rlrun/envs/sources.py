"""An env's data as a stream: checked, counted, split and fingerprinted without being held in memory."""

from __future__ import annotations

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from rlrun import envs
from rlrun.envs.columns import Columns
from rlrun.envs.data import Message, Problem, as_response, for_reward, to_json
from rlrun.envs.files import BadDataError, is_table, is_unicode, read_rows
from rlrun.envs.layout import Example, Split
from rlrun.findings import RlrunError, error

PROMPT_PLACE = "{prompt}"
_MAX_HELD_OUT, _HELD_OUT_ONE_IN = 500, 10


@dataclass(frozen=True)
class Source:
    """Where one split's problems come from, and how their prompts are built."""

    split: Split
    origin: Path | str
    """A file, or a built-in data set's name."""
    columns: Columns
    template: str | None = None
    system_prompt: str | None = None

    @property
    def key(self) -> str:
        return f"env.{self.split}_data"

    def read(self) -> Iterator[tuple[Problem, list[dict[str, str]], str]]:
        """Yield each problem, with its final prompt and its text."""
        is_empty = True
        try:
            for place, problem in self._problems():
                is_empty, text = False, problem.as_text()
                if not (text.isascii() or is_unicode(text)):
                    raise BadDataError(place, r"has half of a character, such as \ud83d. Fix or remove it")
                yield problem, self._chat(problem), text
            if is_empty:
                raise BadDataError(None, "has no rows. Each needs a prompt and an answer")
        except BadDataError as bad:
            ending = "" if str(bad).endswith((".", "?")) else "."
            raise RlrunError(error("bad-data", f"{self.origin}{bad}{ending}", self.key)) from bad

    def _problems(self) -> Iterator[tuple[str, Problem]]:
        if isinstance(self.origin, Path):
            rows = read_rows(self.origin, self.columns.is_header)
            return self.columns.problems(rows, are_cells=is_table(self.origin))
        data = envs.load(self.origin, None)
        return (("", problem) for problem in (data.train if self.split == "train" else data.held_out))

    def _chat(self, problem: Problem) -> list[dict[str, str]]:
        messages = problem.prompt
        if self.template and (problem.is_text or isinstance(self.origin, str)):
            messages = (*messages[:-1], Message("user", self.template.replace(PROMPT_PLACE, messages[-1].content)))
        if self.system_prompt and messages[0].role != "system":
            messages = (Message("system", self.system_prompt), *messages)
        return [{"role": role, "content": content} for role, content in messages]


@dataclass(frozen=True)
class Scan:
    """The counts and digests from one pass over a source."""

    source: Source
    digest: str
    """A hash of its problems, so that the file's format does not count."""
    rows: int
    first: str
    """The first problem, as it is passed to the reward."""
    other_answer: str | None
    """The first answer that is not the first problem's, as a response."""
    longest_prompt: int
    """In characters."""
    longest_prompt_bytes: int
    rows_digest: str
    """A hash of its rows, which no prompt template changes."""
    prompts: frozenset[int]
    """The hashes of held-out prompts: of all in an eval source, and in a training source of those that it has too."""

    def read_again(self) -> Iterator[tuple[Problem, list[dict[str, str]], str]]:
        digest = hashlib.sha256()
        for problem, messages, text in self.source.read():
            digest.update(_fingerprint(messages, text))
            yield problem, messages, text
        if digest.hexdigest() != self.digest:
            message = f"{self.source.origin} changed after the run was planned. Launch it again."
            raise RlrunError(error("input-changed", message, self.source.key))


@dataclass(frozen=True)
class Data:
    """An env's training and evaluation data."""

    train: Scan
    eval: Scan | None
    held_out: frozenset[int] = frozenset()
    """Without eval data: the split ranks of the training prompts that take its place."""
    held_out_rows: int = 0
    seed: int = 0

    @property
    def train_rows(self) -> int:
        return self.train.rows - self.held_out_rows

    @property
    def eval_rows(self) -> int:
        return self.eval.rows if self.eval else self.held_out_rows

    @property
    def digests(self) -> dict[str, str]:
        held_out = hashlib.sha256(f"{self.train.digest} {sorted(self.held_out)}".encode()).hexdigest()
        return {"env.train_data": self.train.digest, "env.eval_data": self.eval.digest if self.eval else held_out}

    @property
    def held_out_digest(self) -> str:
        """A hash of the rows that a run is evaluated on."""
        if self.eval:
            return self.eval.rows_digest
        return hashlib.sha256(f"{self.train.rows_digest} {sorted(self.held_out)}".encode()).hexdigest()

    def examples(self) -> Iterator[Example]:
        indices = {"train": count(), "eval": count()}
        for scanned in filter(None, [self.train, self.eval]):
            for problem, messages, text in scanned.read_again():
                is_held_out = self.held_out and _split_rank(problem, self.seed) in self.held_out
                split: Split = "eval" if is_held_out else scanned.source.split
                yield Example(messages, for_reward(text, messages), next(indices[split]), split)


def scan(
    source: Source, held_out: frozenset[int] = frozenset(), ranks: Counter[int] | None = None, seed: int = 0
) -> Scan:
    """Read a source once. `held_out` is the eval source's `prompts`; `ranks` receives the rows of each split rank."""
    digest, rows_digest, rows, first, longest, most_bytes = hashlib.sha256(), hashlib.sha256(), 0, "", 0, 0
    prompts, answers = set(), list[Any]()
    for problem, messages, text in source.read():
        digest.update(_fingerprint(messages, text))
        rows, first = rows + 1, first or for_reward(text, messages)
        if len(answers) < 2 and problem.answer not in answers:
            answers.append(problem.answer)
        rows_digest.update(text.encode())
        whole = "".join(message["content"] for message in messages)
        longest, most_bytes = max(longest, len(whole)), max(most_bytes, len(whole.encode(errors="replace")))
        prompt = hash(tuple(message.content.strip() for message in problem.prompt))
        if source.split == "eval" or prompt in held_out:
            prompts.add(prompt)
        if ranks is not None:
            ranks[_split_rank(problem, seed)] += 1
    other = as_response(answers[1]) if answers[1:] else None
    return Scan(
        source, digest.hexdigest(), rows, first, other, longest, most_bytes, rows_digest.hexdigest(), frozenset(prompts)
    )


def hold_out(source: Source, prompts: int | None, seed: int) -> Data:
    """Hold out the prompts with the lowest split ranks. A prompt's copies share its rank, so none is trained on."""
    ranks: Counter[int] = Counter()
    scanned = scan(source, ranks=ranks, seed=seed)
    chosen = heapq.nsmallest(prompts or max(1, min(_MAX_HELD_OUT, len(ranks) // _HELD_OUT_ONE_IN)), ranks)
    return Data(scanned, None, frozenset(chosen), sum(ranks[rank] for rank in chosen), seed)


def _split_rank(problem: Problem, seed: int) -> int:
    text = "\0".join([str(seed), *(message.content for message in problem.prompt)])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


def _fingerprint(messages: list[dict[str, str]], text: str) -> bytes:
    return f"{to_json(messages)}{text}\n".encode(errors="replace")
