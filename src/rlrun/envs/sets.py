"""An env's training and held-out sets, and the examples that they give."""

from __future__ import annotations

import hashlib
import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlrun.envs.data import for_reward
from rlrun.envs.layout import Example, Split
from rlrun.envs.scans import Scan
from rlrun.envs.sources import Read

_MAX_HELD_OUT, _HELD_OUT_ONE_IN = 500, 10


@dataclass(frozen=True)
class DataSet:
    """One training set or one held-out set."""

    split: Split
    scan: Scan
    rows: int
    reward: int | None = 0
    """Its place among the env's rewards. It may have none if it has an agent."""
    share: float = 1.0
    """Of the prompts that are trained on."""
    samples: int = 1
    temperature: float = 0.0
    agent: int | None = None
    """Its place among the env's interactions and sets of tools."""

    @property
    def name(self) -> str:
        return self.scan.source.name

    @property
    def reward_key(self) -> str:
        return f"{self.scan.source.key}.reward" if self.name else "env.reward"


@dataclass(frozen=True)
class Data:
    """An env's data. A held-out set that was split from a training set has that one's scan."""

    train: tuple[DataSet, ...]
    eval: tuple[DataSet, ...]
    held_out: frozenset[int] = frozenset()
    """Without eval data: the keys of the training prompts that take its place."""

    @property
    def sets(self) -> tuple[DataSet, ...]:
        return (*self.train, *self.eval)

    @property
    def is_named(self) -> bool:
        return any(one.name for one in self.sets)

    @property
    def train_rows(self) -> int:
        return sum(one.rows for one in self.train)

    @property
    def eval_rows(self) -> int:
        return sum(one.rows for one in self.eval)

    @property
    def eval_samples(self) -> int:
        return sum(one.rows * one.samples for one in self.eval)

    def digests(self, rewards: Sequence[str] = ()) -> dict[str, str]:
        """Hash all that the trainer is given. For the id, `rewards` has the digests of the env's rewards."""
        named: dict[int | None, str] = {None: ""}
        named |= dict(enumerate(rewards or map(str, range(len(self.sets)))))
        train = [[one.name, one.scan.digest, named[one.reward], one.share] for one in self.train]
        held_out = [
            [one.name, self._of_held_out(one, one.scan.digest), named[one.reward], one.samples, one.temperature]
            for one in self.eval
        ]
        return {"env.train_data": _combined(train), "env.eval_data": _combined(held_out)}

    @property
    def held_out_digest(self) -> str:
        """A hash of the rows that a run is evaluated on."""
        return _combined([[one.name, self._of_held_out(one, one.scan.rows_digest)] for one in self.eval])

    @cached_property
    def overlaps(self) -> list[tuple[DataSet, int, int]]:
        """Each held-out set that has prompts which are trained on too, with their number and that of all."""
        found = []
        for one in () if self.held_out else self.eval:
            prompts = set(one.scan.keys)
            if both := {key for trained in self.train for key in prompts.intersection(trained.scan.keys)}:
                found.append((one, len(both), len(prompts)))
        return found

    def examples(self) -> Iterator[tuple[DataSet, Example]]:
        """Yield each row once, set after set, with its index in its set."""
        split_off: dict[Scan, list[Read]] = defaultdict(list)
        for one in self.sets:
            reads = split_off.get(one.scan) or self._without_held_out(one, split_off[one.scan])
            for index, read in enumerate(reads):
                problem = for_reward(read.text, read.messages, self._tag(one, index))
                yield one, Example(read.messages, problem, index, one.split)

    def _without_held_out(self, own: DataSet, split_off: list[Read]) -> Iterator[Read]:
        is_split = own.split == "train" and any(one.scan is own.scan for one in self.eval)
        keys = iter(own.scan.keys)
        for read in own.scan.read_again():
            if is_split and next(keys, None) in self.held_out:
                split_off.append(read)
            else:
                yield read

    def _tag(self, own: DataSet, index: int) -> dict[str, Any] | None:
        """Return what travels with a row, so that any backend's hook can tell its set."""
        agent = {} if own.agent is None else {"agent": own.agent}
        if not own.name:
            return {"reward": own.reward, **agent} if own.reward or agent else None
        of_held_out = {"row": index, "temperature": own.temperature} if own.split == "eval" else {}
        return {"set": own.name, "reward": own.reward, **agent, **of_held_out}

    def _of_held_out(self, own: DataSet, digest: str) -> str:
        is_split = own.scan.source.split == "train"
        return hashlib.sha256(f"{digest} {sorted(self.held_out)}".encode()).hexdigest() if is_split else digest


def hold_out(scans: Sequence[Scan], prompts: int | None) -> tuple[frozenset[int], list[int]]:
    """Choose each set's prompts with the lowest keys, and count the rows that each set loses.

    A prompt's copies share its key, so none is trained on, in any set.
    """
    counts, chosen = [Counter(one.keys) for one in scans], set[int]()
    for own in counts:
        chosen.update(heapq.nsmallest(prompts or max(1, min(_MAX_HELD_OUT, len(own) // _HELD_OUT_ONE_IN)), own))
    return frozenset(chosen), [sum(own[key] for key in chosen) for own in counts]


def _combined(sets: Sequence[Sequence[Any]]) -> str:
    """A set without a name is known by its digest alone, as its other settings are keys of the run."""
    name, digest, *_ = sets[0]
    return hashlib.sha256(json.dumps(sets).encode()).hexdigest() if name else str(digest)
