"""Pick the one word of three that is in a category: a small chat model learns it in a minute or two."""

from __future__ import annotations

import random
from collections.abc import Sequence
from itertools import permutations
from typing import TypeVar

from rlrun.envs.data import DataSet, Message, Problem

T = TypeVar("T")

TRAIN, HELD_OUT = 1024, 128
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


def build() -> DataSet:
    rng = random.Random(0)

    def choose(items: Sequence[T]) -> T:
        # Only `random()` is promised to stay the same across Python versions, and run ids depend on it.
        return items[int(rng.random() * len(items))]

    orders = list(permutations(WORDS, 3))
    # No three words meet twice, so that a held-out problem is not a training problem reordered.
    by_words: dict[frozenset[str], Problem] = {}
    while len(by_words) < TRAIN + HELD_OUT:
        word_of = {category: choose(WORDS[category]) for category in choose(orders)}
        asked = choose(list(word_of))
        question = Message("user", f"Which {asked}: {', '.join(word_of.values())}?")
        by_words.setdefault(frozenset(word_of.values()), Problem((*WORKED_EXAMPLE, question), word_of[asked]))
    problems = tuple(by_words.values())
    return DataSet(train=problems[HELD_OUT:], held_out=problems[:HELD_OUT])
