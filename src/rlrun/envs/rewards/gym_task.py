"""A reasoning-gym task's own scorer, applied to the response's final answer."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

RUN_THE_RESPONSE = (
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),
    # These give it to sympy's `parse_expr`, which calls `eval` too.
    *("countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"),
)
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_TUPLE = "__tuple__"


def score(response: str, row: Mapping[str, Any]) -> float:
    """Scorers give a part of the reward to any text that holds the answer, so they see only what is in the tags."""
    if row["task"] in RUN_THE_RESPONSE:
        raise ValueError(f"the scorer of {row['task']} would run the response as Python")
    said = response.rpartition("</think>")[2].partition("<think>")[0]
    answer = [said, *_TAG.findall(said)][-1].strip()
    entry = json.loads(row["entry"], object_hook=lambda one: tuple(one[_TUPLE]) if _TUPLE in one else one)
    if row["task"] == "game_of_life_halting":  # Its scorer compares `bool` of the texts, and so accepts any.
        return float(answer.lower() == entry["answer"].lower())
    scorer = _scorer(row["task"])
    try:
        return float(scorer(answer, entry)) if answer else 0.0
    except Exception:  # Some raise on an answer in another form, which is only a wrong one.
        if answer == entry["answer"]:
            raise
        return 0.0


def packed(value: Any) -> Any:
    """Mark the tuples, which JSON would turn into lists that some scorers find unequal."""
    if isinstance(value, dict):
        return {str(name): packed(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        items = list(map(packed, value))
        return {_TUPLE: items} if isinstance(value, tuple) else items
    return value


@cache
def _scorer(task: str) -> Any:
    import reasoning_gym

    return reasoning_gym.get_score_answer_fn(task)
