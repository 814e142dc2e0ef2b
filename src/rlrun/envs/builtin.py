"""The built-in data sets. They are generated, and come out the same on every machine."""

from __future__ import annotations

import random
from collections.abc import Sequence
from itertools import permutations, product
from string import digits
from typing import TypeVar

from rlrun.envs.data import Message, Problem, Splits, shuffled

T = TypeVar("T")

LARGEST_NUMBER, LARGEST_TARGET = 99, 100
QUESTION = (
    "Using the numbers {numbers}, each exactly once, and + - * /, write an expression that equals {target}. "
    "End with it in tags, as in <answer>(1 + 2) / 3</answer>."
)
WORDS = {
    "animal": ("dog", "cat", "horse", "cow", "lion", "tiger", "bear", "wolf", "fox", "mouse", "sheep", "monkey"),
    "food": ("bread", "rice", "cheese", "pizza", "soup", "cake", "salad", "pasta", "apple", "egg", "butter"),
    "color": ("red", "blue", "green", "yellow", "purple", "pink", "black", "white", "brown", "gray", "gold"),
    "vehicle": ("car", "bus", "truck", "train", "boat", "ship", "plane", "bike", "van", "taxi", "tractor"),
}  # fmt: skip
WORKED_EXAMPLE = (
    Message("system", "Answer only."),
    Message("user", "Which tool: river, hammer, shirt?"),
    Message("assistant", "hammer"),
)


def build_copy() -> Splits:
    """Build "repeat the first of three digits", which a random two-layer model learns in seconds."""
    prompts = shuffled((" ".join(three) for three in product(digits, repeat=3)), "copy")
    held_out = 200
    problems = tuple(Problem((Message("user", f"{prompt} ="),), prompt[0]) for prompt in prompts)
    return Splits(train=problems[held_out:], held_out=problems[:held_out])


def build_countdown() -> Splits:
    """Build "reach a target with three or four numbers". Every problem is made from a solution."""
    rng, train, held_out = random.Random(0), 8192, 256
    by_numbers: dict[tuple[int, ...], Problem] = {}
    while len(by_numbers) < train + held_out:
        target, *others = drawn = [_choose(rng, range(1, LARGEST_NUMBER + 1)) for _ in range(_choose(rng, (3, 4)))]
        for number in others:
            results = [target + number, abs(target - number), target * number]
            results += [target // number] if target % number == 0 else []
            target = _choose(rng, results)
        if 0 < target <= LARGEST_TARGET:
            numbers = sorted(drawn)
            question = Message("user", QUESTION.format(numbers=", ".join(map(str, numbers)), target=target))
            by_numbers.setdefault(tuple(numbers), Problem((question,), str(target), {"nums": numbers}))
    problems = tuple(by_numbers.values())
    return Splits(train=problems[held_out:], held_out=problems[:held_out])


def build_pick() -> Splits:
    """Build "pick the word of three that is in a category", which a small chat model learns in a minute or two."""
    rng, train, held_out = random.Random(0), 1024, 128
    orders = list(permutations(WORDS, 3))
    # No three words meet twice, so that a held-out problem is not a training problem reordered.
    by_words: dict[frozenset[str], Problem] = {}
    while len(by_words) < train + held_out:
        word_of = {category: _choose(rng, WORDS[category]) for category in _choose(rng, orders)}
        asked = _choose(rng, list(word_of))
        question = Message("user", f"Which {asked}: {', '.join(word_of.values())}?")
        by_words.setdefault(frozenset(word_of.values()), Problem((*WORKED_EXAMPLE, question), word_of[asked]))
    problems = tuple(by_words.values())
    return Splits(train=problems[held_out:], held_out=problems[:held_out])


def build_seeds() -> Splits:
    """Build rows that have only a `seed`, for an env that writes its own prompt."""
    train, held_out = 4096, 112
    problems = tuple(Problem((Message("user", ""),), None, {"seed": seed}) for seed in range(train + held_out))
    return Splits(train=problems[held_out:], held_out=problems[:held_out])


def build_sums() -> Splits:
    """Build products of large numbers, which a model gets wrong without a calculator."""
    rng, train, held_out = random.Random(0), 4096, 128
    problems = []
    for _ in range(train + held_out):
        a, b, c = (_choose(rng, range(10_000, 1_000_000)) for _ in range(3))
        question = Message("user", f"What is {a} * {b} - {c}? End with a line such as Answer: 12")
        problems.append(Problem((question,), str(a * b - c)))
    return Splits(train=tuple(problems[held_out:]), held_out=tuple(problems[:held_out]))


def _choose(rng: random.Random, items: Sequence[T]) -> T:
    # Only `random()` is promised to stay the same across Python versions, and run ids depend on it.
    return items[int(rng.random() * len(items))]
