"""An env is data and a reward. These are the built-in ones, by name."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path

from rlrun.envs import copy, countdown, pick
from rlrun.envs.data import DataSet, Problem

DATA_SETS: dict[str, Callable[[], DataSet]] = {"copy": copy.build, "countdown": countdown.build, "pick": pick.build}
REWARDS = {
    name: Path(__file__).with_name("rewards") / file
    for name, file in {"countdown": "countdown.py", "exact_match": "exact_match.py", "math": "same_maths.py"}.items()
}
REWARD_VERSIONS = {"countdown": 1, "exact_match": 1, "math": 2}
"""Raise one whenever its scores change. It is in the id."""

__all__ = ["DATA_SETS", "REWARDS", "REWARD_VERSIONS", "DataSet", "Problem", "load"]


@cache
def load(train_data: str, eval_data: str | None) -> DataSet:
    data = DATA_SETS[train_data]()
    if eval_data in (None, train_data):
        return data
    return DataSet(data.train, load(str(eval_data), None).held_out)
