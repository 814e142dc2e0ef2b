"""Reading a portable env's data and reward, once for all the points of a sweep that share them."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from rlrun import envs
from rlrun.config import keys
from rlrun.config.overrides import format_value
from rlrun.config.schema import Env, Run
from rlrun.config.types import Mark, is_placeholder
from rlrun.envs import hub_data
from rlrun.envs.columns import Columns
from rlrun.envs.contents import Contents
from rlrun.envs.layout import Split
from rlrun.envs.reward_code import RewardCode, find_reward
from rlrun.envs.sources import PROMPT_PLACE, Data, Source, hold_out, scan
from rlrun.findings import RlrunError, did_you_mean, error, needs, note
from rlrun.probe.needs import Extra

T = TypeVar("T")
_NOT_IN_THE_DIGEST = {"name", "variables", *(key.removeprefix("env.") for key in keys.marked(Mark.REWARD_LIMIT))}


def placeholder_digests(env: Env) -> dict[str, str]:
    """Return digests for an env that cannot be read yet, which keep a sweep's points apart."""
    settings = env.model_dump(exclude_defaults=True, exclude=_NOT_IN_THE_DIGEST)
    return {"env.train_data": f"unread/{hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]}"}


class EnvProbe:
    """A cache of data and rewards. `data` and `reward` raise `RlrunError` for what cannot be read."""

    def __init__(self, *, launching: bool) -> None:
        self.is_launching = launching
        self.unfetched: dict[str, str] = {}
        """Hub data sets that are not on this machine, each with the key that names it."""
        self._results: dict[tuple[Any, ...], Any] = {}
        self.missing_extra = cache(lambda module: Extra("data", (module,)).check(use_network=launching))

    def contents(self, run: Run) -> Contents | None:
        try:
            return Contents(self.data(run.env), self.reward(run))
        except RlrunError:
            return None

    def reward(self, run: Run) -> RewardCode:
        return self.cached(find_reward, run.env.reward, tuple(run.env.include), run.run.root)

    def data(self, env: Env) -> Data:
        if env.prompt_template and PROMPT_PLACE not in env.prompt_template:
            message = (
                f"env.prompt_template is {format_value(env.prompt_template)}, which has no {PROMPT_PLACE}. Add it."
            )
            raise RlrunError(error("bad-value", message, "env.prompt_template"))
        if env.train_data is None:
            message = f"env.reward={env.reward} has no data to grade. Add env.train_data=FILE."
            raise RlrunError(error("missing-value", message, "env.train_data"))
        columns = Columns(env.prompt_column, env.answer_column)
        self._locate_both(env.train_data, env.eval_data)
        train = Source("train", self._origin("train", env.train_data), columns, env.prompt_template, env.system_prompt)
        if env.eval_data is None and isinstance(train.origin, Path):
            return self.cached(hold_out, train, env.held_out, env.split_seed)
        held_out = replace(train, split="eval", origin=self._origin("eval", env.eval_data or env.train_data))
        scanned = self.cached(scan, held_out)
        return Data(self.cached(scan, train, scanned.prompts), scanned)

    def cached(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` once for these arguments. Unlike `functools.cache`, remember an `RlrunError` too."""
        call = (function, *arguments)
        if call not in self._results:
            try:
                self._results[call] = function(*arguments)
            except RlrunError as problem:
                self._results[call] = problem
        result: T | RlrunError = self._results[call]
        if isinstance(result, RlrunError):
            raise RlrunError(*result.findings)
        return result

    def _locate_both(self, train: str, held_out: str | None) -> None:
        """Locate both splits before raising, so that one refusal names both files and one round fetches both."""
        names: dict[Split, str] = {"train": train, "eval": held_out} if held_out else {"train": train}
        problems = []
        for split, name in names.items():
            try:
                self._origin(split, name)
            except RlrunError as problem:
                problems.append(problem)
        if problems:
            raise RlrunError(*(finding for problem in problems for finding in problem.findings))

    def _origin(self, split: Split, name: str) -> Path | str:
        return name if name in envs.DATA_SETS else self.cached(self._file, split, name)

    def _file(self, split: Split, name: str) -> Path:
        key = f"env.{split}data"
        if is_placeholder(name):
            raise RlrunError  # The site value that it is built from is reported instead.
        if name.isidentifier():
            message = (
                f"{key} is {name}, which is not built in; rlrun has {', '.join(envs.DATA_SETS)}."
                f"{did_you_mean(name, envs.DATA_SETS) or ' A file needs its suffix, and a hub name its owner.'}"
            )
            raise RlrunError(error("bad-value", message, key))
        path = Path(name) if os.path.isabs(name) else self._from_hub(hub_data.with_split(name, key), key)
        if not os.path.isfile(path):  # A pipe could not be read twice.
            problem = "is not a file" if os.path.exists(path) else "does not exist"
            raise RlrunError(needs("missing-path", f"{key} is {path}, which {problem}. Add {key}=FILE.", key))
        if path.suffix.lower() in (".parquet", ".pq"):
            self._require("pyarrow")
        return path

    def _from_hub(self, name: str, key: str) -> Path:
        path = hub_data.cached_file(name)
        if not os.path.exists(path):
            self._require("datasets")
            self.unfetched[name] = key
            message = f"{key} is {name}, which a launch fetches from the hub. Its rows will decide the run's id."
            raise RlrunError(note("will-download", message, key))
        return path

    def _require(self, module: str) -> None:
        if missing := self.missing_extra(module):
            raise RlrunError(missing)
