"""An env is data and a reward. These are the built-in ones, by name."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rlrun.envs.builtin import build_copy, build_countdown, build_pick, build_seeds, build_sums
from rlrun.envs.data import Problem, Splits


class BuiltIn(NamedTuple):
    """Where an interaction or a tool is defined."""

    file: Path
    name: str
    version: int
    """Increase it whenever the behaviour changes. It is in the id."""


DATA_SETS: dict[str, Callable[[], Splits]] = {
    "copy": build_copy,
    "countdown": build_countdown,
    "pick": build_pick,
    "seeds": build_seeds,
    "sums": build_sums,
}
_REWARD_FILES = {
    "countdown": "countdown.py",
    "exact_match": "exact_match.py",
    "math": "same_maths.py",
    "reasoning_gym": "gym_task.py",
}
REWARDS = {name: Path(__file__).with_name("rewards") / file for name, file in _REWARD_FILES.items()}
REWARD_VERSIONS = {"countdown": 1, "exact_match": 1, "math": 2, "reasoning_gym": 1}
"""Increase a reward's version whenever its scores change. It is in the id."""
AGENTS_FOLDER = Path(__file__).with_name("agents")
INTERACTIONS = {"guess": BuiltIn(AGENTS_FOLDER / "guess.py", "Guess", 1)}
TOOLS = {"calculator": BuiltIn(AGENTS_FOLDER / "calculator.py", "calculate", 1)}

__all__ = ["DATA_SETS", "REWARDS", "REWARD_VERSIONS", "Problem", "Splits", "load"]


@cache
def load(train_data: str, eval_data: str | None) -> Splits:
    data = DATA_SETS[train_data]()
    if eval_data in (None, train_data):
        return data
    return Splits(data.train, load(str(eval_data), None).held_out)
