"""An env is data and a reward. These are the built-in ones, by name."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path

from rlrun.envs.builtin import build_copy, build_countdown, build_pick
from rlrun.envs.data import Problem, Splits

DATA_SETS: dict[str, Callable[[], Splits]] = {"copy": build_copy, "countdown": build_countdown, "pick": build_pick}
_REWARD_FILES = {
    "countdown": "countdown.py",
    "exact_match": "exact_match.py",
    "math": "same_maths.py",
    "reasoning_gym": "gym_task.py",
}
REWARDS = {name: Path(__file__).with_name("rewards") / file for name, file in _REWARD_FILES.items()}
REWARD_VERSIONS = {"countdown": 1, "exact_match": 1, "math": 2, "reasoning_gym": 1}
"""Increase a reward's version whenever its scores change. It is in the id."""

__all__ = ["DATA_SETS", "REWARDS", "REWARD_VERSIONS", "Problem", "Splits", "load"]


@cache
def load(train_data: str, eval_data: str | None) -> Splits:
    data = DATA_SETS[train_data]()
    if eval_data in (None, train_data):
        return data
    return Splits(data.train, load(str(eval_data), None).held_out)
