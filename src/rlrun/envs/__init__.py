"""Built-in data sets and rewards, by name."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from rlrun.envs import copy, pick
from rlrun.envs.data import DataSet, Problem
from rlrun.envs.rewards import Reward, exact_match

DATA_SETS: dict[str, Callable[[], DataSet]] = {"copy": copy.build, "pick": pick.build}
REWARDS: dict[str, Reward] = {"exact_match": exact_match}

__all__ = ["DATA_SETS", "REWARDS", "DataSet", "Problem", "Reward", "load"]


@cache
def load(train_data: str, eval_data: str | None) -> DataSet:
    data = DATA_SETS[train_data]()
    if eval_data in (None, train_data):
        return data
    return DataSet(data.train, load(str(eval_data), None).held_out)
