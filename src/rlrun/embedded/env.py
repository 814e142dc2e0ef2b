"""The data and the reward that a run was frozen with."""

from __future__ import annotations

import json
from pathlib import Path

from rlrun import envs
from rlrun.backends.embedded.options import LAYOUT
from rlrun.config.schema import Run
from rlrun.envs.data import DataSet, Message, Problem
from rlrun.envs.layout import ENV_FOLDER
from rlrun.envs.reward_code import find_reward
from rlrun.runtime.reward import Grader
from rlrun.store.env import write_reward


def open_env(run: Run, run_dir: Path) -> tuple[DataSet, Grader]:
    env = run.env
    if not LAYOUT.train(run_dir).exists() and env.train_data in envs.DATA_SETS and env.reward in envs.REWARDS:
        # An older folder holds only the names of its built-in data and reward.
        write_reward(run, find_reward(env.reward, (), run.run.root), run_dir)
        data = envs.load(env.train_data, env.eval_data)
    else:
        data = DataSet(_problems(LAYOUT.train(run_dir)), _problems(LAYOUT.eval(run_dir)))
    return data, Grader(run_dir / ENV_FOLDER)


def _problems(path: Path) -> tuple[Problem, ...]:
    with path.open("rb") as file:
        return tuple(
            Problem(tuple(Message(**message) for message in row["prompt"]), *json.loads(row["problem"]))
            for row in map(json.loads, file)
        )
