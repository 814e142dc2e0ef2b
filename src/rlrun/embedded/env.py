"""The data and the reward that a run was frozen with."""

from __future__ import annotations

import json
from pathlib import Path

from rlrun.backends.embedded.options import LAYOUT
from rlrun.envs.data import DataSet, Message, Problem
from rlrun.envs.layout import ENV_FOLDER
from rlrun.runtime.reward import Grader


def open_env(run_dir: Path) -> tuple[DataSet, Grader]:
    data = DataSet(_problems(LAYOUT.train(run_dir)), _problems(LAYOUT.eval(run_dir)))
    return data, Grader(run_dir / ENV_FOLDER)


def _problems(path: Path) -> tuple[Problem, ...]:
    with path.open("rb") as file:
        return tuple(
            Problem(tuple(Message(**message) for message in row["prompt"]), *json.loads(row["problem"])[:2])
            for row in map(json.loads, file)
        )
