"""Problems, and sets of them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Message(NamedTuple):
    role: str
    content: str


class Problem(NamedTuple):
    prompt: tuple[Message, ...]
    answer: str


@dataclass(frozen=True)
class DataSet:
    train: tuple[Problem, ...]
    held_out: tuple[Problem, ...]

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.train, self.held_out]).encode()).hexdigest()


def shuffled(items: Iterable[T], seed: str) -> list[T]:
    """A shuffle that is the same on every Python version, which `random.shuffle` does not promise."""
    return sorted(items, key=lambda item: hashlib.sha256(f"{seed} {item}".encode()).digest())
