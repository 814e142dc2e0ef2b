"""Repeat the first of three digits: a task that a random two-layer model learns in seconds."""

from __future__ import annotations

from itertools import product
from string import digits

from rlrun.envs.data import DataSet, Message, Problem, shuffled

HELD_OUT = 200


def build() -> DataSet:
    prompts = shuffled((" ".join(three) for three in product(digits, repeat=3)), "copy")
    problems = tuple(Problem((Message("user", f"{prompt} ="),), prompt[0]) for prompt in prompts)
    return DataSet(train=problems[HELD_OUT:], held_out=problems[:HELD_OUT])
