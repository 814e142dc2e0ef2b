"""A reward scores a response against a problem's answer."""

from __future__ import annotations

from collections.abc import Callable

Reward = Callable[[str, str], float]


def exact_match(response: str, answer: str) -> float:
    """1 if the response is the answer, but for letter case, outer spaces and a last full stop."""
    return float(_bare(response) == _bare(answer))


def _bare(text: str) -> str:
    return text.strip().removesuffix(".").rstrip().casefold()
