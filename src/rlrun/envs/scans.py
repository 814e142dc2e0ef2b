"""One pass over a data set, which checks, counts and fingerprints it without holding it in memory."""

from __future__ import annotations

import base64
import hashlib
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrun.envs.columns import Chosen
from rlrun.envs.data import Problem, as_response, for_reward, to_json
from rlrun.envs.files import is_table
from rlrun.envs.remembered import remembered
from rlrun.envs.sources import Read, Source
from rlrun.findings import RlrunError, error

_TURN_MARKER = re.compile(
    r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)?\s*"
    r"(<\|(?:im_start|start_header_id|start|system|user)\|>|<start_of_turn>|\[INST\]|<\uff5cUser\uff5c>)"
)
_TOTAL = re.compile(r"\s*((grand|sub)[ -]?)?(totals?|sum)\s*:?\s*", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Scan:
    """The counts and digests of a data set."""

    source: Source
    chosen: Chosen
    """Its first file's columns."""
    keys: Sequence[int]
    """`prompt_key` of each row."""
    digest: str
    """A hash of its problems, so that the files' format does not count."""
    rows_digest: str
    """A hash of its rows, which no prompt template changes."""
    first: str
    """The first problem, as it is passed to the reward."""
    other_answer: str | None
    """The first answer that is not the first problem's, as a response."""
    longest_prompt: int
    """In characters."""
    longest_prompt_bytes: int
    marked: str | None
    """The place of the first prompt that begins with a chat template's marker, and that marker, as a clause."""
    total: str | None
    """The place of a table's last row, if that looks like a spreadsheet's total."""

    @property
    def rows(self) -> int:
        return len(self.keys)

    def read_again(self) -> Iterator[Read]:
        digest = hashlib.sha256()
        for read in self.source.read():
            digest.update(_fingerprint(read))
            yield read
        if digest.hexdigest() != self.digest:
            message = f"{self.source.origins[0]} changed after the run was planned. Launch it again."
            raise RlrunError(error("input-changed", message, self.source.key))


def scan(source: Source, split_seed: int | None = None) -> Scan:
    """Read a source, unless its files are as they were last time. Give `split_seed` if a part is to be held out."""
    found = remembered(source.files, [repr(source), split_seed], lambda: _scan(source, split_seed))
    chosen = Chosen._make(tuple(part) if isinstance(part, list) else part for part in found.pop("chosen"))
    return Scan(source, chosen, array("Q", base64.b64decode(found.pop("keys"))), **found)


def prompt_key(problem: Problem, split_seed: int | None) -> int:
    """Hash a prompt without its template. With a seed, this is its rank in the split."""
    # The same question under another system turn is no new problem. Run ids depend on a chat's whole rank.
    has_system = split_seed is not None and not problem.is_text
    texts = [*(one.content for one in problem.prompt if has_system or one.role != "system"), *problem.parts.values()]
    texts = [text.strip() for text in texts] if split_seed is None else [str(split_seed), *texts]
    return _key(texts)


def _row_key(read: Read, index: int, split_seed: int | None) -> int:
    """Hash a row from which an env makes a task. If it has only a prompt, the env draws another task each time."""
    is_drawn = read.problem.row.keys() <= set(read.chosen.prompt)
    return _key([str(split_seed), read.text, f"{read.origin if split_seed is None else ''} {index}" * is_drawn])


def _key(texts: Sequence[str]) -> int:
    return int.from_bytes(hashlib.sha256("\0".join(texts).encode(errors="replace")).digest()[:7])


def _scan(source: Source, split_seed: int | None) -> dict[str, Any]:
    digest, rows_digest, keys, answers = hashlib.sha256(), hashlib.sha256(), array("Q"), list[Any]()
    first, marked, longest, most_bytes = None, None, 0, 0
    last_rows: dict[Path | str, Read] = {}
    for read in source.read():
        first, last_rows[read.origin] = first or read, read
        digest.update(_fingerprint(read))
        rows_digest.update(read.text.encode())
        is_the_envs = source.columns.are_the_envs
        keys.append(_row_key(read, len(keys), split_seed) if is_the_envs else prompt_key(read.problem, split_seed))
        if len(answers) < 2 and read.problem.answer not in answers:
            answers.append(read.problem.answer)
        whole = "".join(message["content"] for message in read.messages)
        longest, most_bytes = max(longest, len(whole)), max(most_bytes, len(whole.encode(errors="replace")))
        if not marked and (marker := _TURN_MARKER.match(read.problem.prompt[-1].content)):
            marked = f"{read.origin}, {read.place}, has a prompt that begins with {marker[1]}"
    assert first is not None
    return {
        "chosen": first.chosen,
        "keys": base64.b64encode(keys).decode(),
        "digest": digest.hexdigest(),
        "rows_digest": rows_digest.hexdigest(),
        "first": for_reward(first.text, first.messages),
        "other_answer": as_response(answers[1]) if answers[1:] and answers[1] is not None else None,
        "longest_prompt": longest,
        "longest_prompt_bytes": most_bytes,
        "marked": marked,
        "total": next((f"{read.origin}, {read.place}" for read in last_rows.values() if _is_total(read)), None),
    }


def _is_total(read: Read) -> bool:
    is_cell = isinstance(read.origin, Path) and is_table(read.origin)
    return is_cell and _TOTAL.fullmatch(read.problem.prompt[-1].content) is not None


def _fingerprint(read: Read) -> bytes:
    return f"{to_json(read.messages)}{read.text}\n".encode(errors="replace")
