"""Problems, and sets of them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode
"""Parquet's dates and decimals become text."""


class Message(NamedTuple):
    """One turn of a chat."""

    role: str
    content: str


class Problem(NamedTuple):
    """A prompt and its answer."""

    prompt: tuple[Message, ...]
    answer: Any
    """Text, or a list or a mapping where the data has one."""
    row: Mapping[str, Any] = {}
    """The row that it came from."""
    is_text: bool = False
    """Whether its prompt was given as text, and not as a chat."""

    def as_text(self) -> str:
        return to_json([self.answer, self.row])

    def for_reward(self) -> str:
        return for_reward(self.as_text(), [message._asdict() for message in self.prompt])


def as_response(answer: Any) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer)


def for_reward(text: str, messages: Sequence[Mapping[str, str]]) -> str:
    """Join `Problem.as_text` and the last user turn into one string, which any framework's schema lets through."""
    prompt = next((one["content"] for one in reversed(messages) if one["role"] == "user"), "")
    return f"{text[:-1]},{to_json(prompt)}]"


@dataclass(frozen=True)
class DataSet:
    """A data set that is small enough to be held in memory."""

    train: tuple[Problem, ...]
    held_out: tuple[Problem, ...]

    @cached_property
    def digest(self) -> str:
        splits = [[one[: 3 if one.row else 2] for one in split] for split in (self.train, self.held_out)]
        return hashlib.sha256(json.dumps(splits).encode()).hexdigest()


def shuffled(items: Iterable[T], seed: str) -> list[T]:
    """Shuffle in the same way on every Python version, which `random.shuffle` does not promise."""
    return sorted(items, key=lambda item: hashlib.sha256(f"{seed} {item}".encode()).digest())
