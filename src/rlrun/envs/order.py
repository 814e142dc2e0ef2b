"""The rows that a trainer is given. A mix is written out in its order, so that every backend draws it alike."""

from __future__ import annotations

import heapq
import itertools
import json
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from rlrun.envs.data import shuffled
from rlrun.envs.layout import Example
from rlrun.envs.sets import Data, DataSet


class Mix(NamedTuple):
    """How a mix is drawn. A longer one begins with the rows of a shorter one."""

    rows: int
    seed: int | None
    """None keeps each set's own order."""
    left_out: Collection[tuple[str, int]]
    """The prompts that are too long, by set and index. A trainer that dropped them itself would upset the weights."""


def turns(shares: Sequence[float]) -> Iterator[int]:
    """Yield whose turn it is, for ever. A set's turns are evenly spaced, so any stretch has about its share."""
    due = [(0.5 / share, number, 0) for number, share in enumerate(shares)]
    heapq.heapify(due)
    while True:
        _, number, taken = due[0]
        heapq.heapreplace(due, ((taken + 1.5) / shares[number], number, taken + 1))
        yield number


def for_trainer(data: Data, mix: Mix | None, eval_samples: int) -> Iterator[Example]:
    """Yield the rows of both files. The trainer draws `eval_samples`, so a set that wants more is there in copies."""
    indices = {"train": itertools.count(), "eval": itertools.count()}
    examples = data.examples()
    train = itertools.islice(examples, data.train_rows)
    rows = itertools.chain(
        _mixed(data.train, train, mix) if mix else (example for _, example in train),
        (example for one, example in examples for _ in range(one.samples // eval_samples)),
    )
    for messages, problem, _, split in rows:
        yield Example(messages, problem, next(indices[split]), split)


def _mixed(sets: Sequence[DataSet], examples: Iterable[tuple[DataSet, Example]], mix: Mix) -> Iterator[Example]:
    streams = [_passes(one, mix) for one in sets]
    order = [next(streams[number]) for number in itertools.islice(turns([one.share for one in sets]), mix.rows)]
    starts = dict.fromkeys(order, 0)
    with tempfile.TemporaryFile() as spool:
        for one, example in examples:
            if (one.name, example.index) in starts:
                starts[one.name, example.index] = spool.tell()
                spool.write(json.dumps(example).encode() + b"\n")
        for row in order:
            spool.seek(starts[row])
            yield Example(*json.loads(spool.readline()))


def _passes(own: DataSet, mix: Mix) -> Iterator[tuple[str, int]]:
    """Yield a set's rows for ever: all of them, in a new shuffle, before any comes again."""
    indices = [index for index in range(own.rows) if (own.name, index) not in mix.left_out]
    assert indices, "the plan refuses a set without rows"
    for number in itertools.count():
        for index in indices if mix.seed is None else shuffled(indices, f"{mix.seed} {own.name} {number}"):
            yield own.name, index
