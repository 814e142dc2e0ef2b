"""Reach a target with three or four numbers. Every problem is made from a solution."""

from __future__ import annotations

import random

from rlrun.envs.data import DataSet, Message, Problem

TRAIN, HELD_OUT = 8192, 256
LARGEST_NUMBER, LARGEST_TARGET = 99, 100
QUESTION = (
    "Using the numbers {numbers}, each exactly once, and + - * /, write an expression that equals {target}. "
    "End with it in tags, as in <answer>(1 + 2) / 3</answer>."
)


def build() -> DataSet:
    rng = random.Random(0)

    def below(limit: int) -> int:
        # Only `random()` is promised to stay the same across Python versions, and run ids depend on it.
        return int(rng.random() * limit)

    by_numbers: dict[tuple[int, ...], Problem] = {}
    while len(by_numbers) < TRAIN + HELD_OUT:
        target, *others = drawn = [1 + below(LARGEST_NUMBER) for _ in range(3 + below(2))]
        for number in others:
            results = [target + number, abs(target - number), target * number]
            results += [target // number] if target % number == 0 else []
            target = results[below(len(results))]
        if 0 < target <= LARGEST_TARGET:
            numbers = sorted(drawn)
            question = Message("user", QUESTION.format(numbers=", ".join(map(str, numbers)), target=target))
            by_numbers.setdefault(tuple(numbers), Problem((question,), str(target), {"nums": numbers}))
    problems = tuple(by_numbers.values())
    return DataSet(train=problems[HELD_OUT:], held_out=problems[:HELD_OUT])
