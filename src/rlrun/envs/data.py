"""Problems, and sets of them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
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
    parts: Mapping[str, str] = {}
    """The text of each other column that the template names."""

    def as_text(self) -> str:
        return to_json([self.answer, self.row])


def as_text(value: Any) -> str:
    """Write a value the same way whichever type the format gave it: 42, 42.0 and "42" all become "42"."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return str(int(value))
    if isinstance(value, float) and abs(value) < 1:
        return format(Decimal(repr(value)), "f")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)


def as_response(answer: Any) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer)


def for_reward(text: str, messages: Sequence[Mapping[str, str]], tag: Mapping[str, Any] | None = None) -> str:
    """Join `Problem.as_text`, the last user turn and a tag into one string, which any framework lets through."""
    prompt = next((one["content"] for one in reversed(messages) if one["role"] == "user"), "")
    return f"{text[:-1]},{to_json([prompt, tag] if tag else [prompt])[1:]}"


@dataclass(frozen=True)
class Splits:
    """Training and held-out problems that are few enough to be held in memory."""

    train: tuple[Problem, ...]
    held_out: tuple[Problem, ...]

    @cached_property
    def digest(self) -> str:
        splits = [[one[: 3 if one.row else 2] for one in split] for split in (self.train, self.held_out)]
        return hashlib.sha256(json.dumps(splits).encode()).hexdigest()


def shuffled(items: Iterable[T], seed: str) -> list[T]:
    """Shuffle in the same way on every Python version, which `random.shuffle` does not promise."""
    return sorted(items, key=lambda item: hashlib.sha256(f"{seed} {item}".encode()).digest())
