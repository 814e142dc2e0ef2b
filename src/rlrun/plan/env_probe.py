"""Reading and checking a portable env, once for all the points of a sweep that share it."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from rlrun import envs
from rlrun.backends.base import Backend
from rlrun.config.overrides import format_value
from rlrun.config.schema import Env, Run
from rlrun.envs import hub_data
from rlrun.envs.columns import Columns
from rlrun.envs.contents import Contents
from rlrun.envs.layout import Split
from rlrun.envs.reward_code import RewardCode, check_source, find_reward
from rlrun.envs.sources import PROMPT_PLACE, Data, Source, hold_out, scan
from rlrun.findings import Finding, RlrunError, did_you_mean, error, needs, note, warning
from rlrun.plan.checks.env import Trial, _check_included
from rlrun.plan.identity import PATIENCE
from rlrun.probe.needs import Extra

T = TypeVar("T")


def stand_ins(env: Env) -> dict[str, str]:
    """In place of the digests of an env that cannot be read yet, to keep a sweep's points apart."""
    patience = (key.removeprefix("env.") for key in PATIENCE)
    reading = env.model_dump(exclude_defaults=True, exclude={"name", "variables", *patience})
    return {"env.train_data": f"unread/{hashlib.sha256(json.dumps(reading).encode()).hexdigest()[:12]}"}


class EnvProbe:
    def __init__(self, *, launching: bool) -> None:
        self._launching = launching
        self.unfetched: dict[str, str] = {}
        """Hub data sets that are not on this machine, each with the key that names it."""
        self._outcomes: dict[tuple[Any, ...], Any] = {}
        self._unmet = cache(lambda need: need.check(use_network=launching))

    def contents(self, run: Run) -> Contents | None:
        try:
            return Contents(self._data(run.env), self._reward(run))
        except RlrunError:
            return None

    def check(self, run: Run, backend: Backend) -> Iterator[Finding]:
        if not run.env.is_portable:
            return
        found: list[Finding] = []
        for look in (self._check_data, self._check_reward):
            try:
                found += look(run)
            except RlrunError as problem:
                found += problem.findings
        if (layout := backend.layout_for(run)) and layout.format == "parquet":
            found += filter(None, [self._unmet(Extra("data", ("pyarrow",)))])
        yield from found
        if self._launching and all(one.level != "error" for one in found) and (contents := self.contents(run)):
            yield from self._once(Trial.findings, Trial.of(run, contents))

    def _check_data(self, run: Run) -> Iterator[Finding]:
        env, data = run.env, self._data(run.env)
        if data.eval and (env.held_out or env.split_seed):
            key = "env.held_out" if env.held_out else "env.split_seed"
            fix = "Add env.eval_data=null" if env.eval_data else "A built-in data set has its own held-out part"
            yield warning("no-effect", f"{key} has no effect where there is eval data. {fix}.", key)
        if data.eval and data.train.prompts and not run.evaluates_only:
            message = (
                f"{len(data.train.prompts):,} of the {len(data.eval.prompts):,} held-out prompts are trained on too, "
                "so eval_reward flatters the model."
            )
            yield warning(
                "held-out-is-trained-on",
                message,
                "env.eval_data",
                "env.train_data",
                fix=["env.eval_data=null"],
                otherwise="take them out of one file",
            )
        if data.held_out:
            message = f"{data.eval_rows:,} of the {data.train.rows:,} rows of {env.train_data} are held out."
            yield note("held-out", f"{message} env.eval_data=FILE trains on all of them.", "env.eval_data")

    def _check_reward(self, run: Run) -> Iterator[Finding]:
        code, is_here = self._reward(run), run.backend.python is None
        if not code.is_built_in:
            yield from self._once(_source_findings, code, is_here)
            yield from _check_included(run, code)

    def _reward(self, run: Run) -> RewardCode:
        return self._once(find_reward, run.env.reward, tuple(run.env.include), run.run.root)

    def _data(self, env: Env) -> Data:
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
            return self._once(hold_out, train, env.held_out, env.split_seed)
        held_out = replace(train, split="eval", origin=self._origin("eval", env.eval_data or env.train_data))
        scanned = self._once(scan, held_out)
        return Data(self._once(scan, train, scanned.prompts), scanned)

    def _locate_both(self, train: str, held_out: str | None) -> None:
        """So that one refusal names both files, and one round fetches both."""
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
        return name if name in envs.DATA_SETS else self._once(self._file, split, name)

    def _file(self, split: Split, name: str) -> Path:
        key = f"env.{split}_data"
        if "<site." in name:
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
        if missing := self._unmet(Extra("data", (module,))):
            raise RlrunError(missing)

    def _once(self, function: Callable[..., T], *arguments: Any) -> T:
        """Unlike `functools.cache`, this remembers a refusal too."""
        call = (function, *arguments)
        if call not in self._outcomes:
            try:
                self._outcomes[call] = function(*arguments)
            except RlrunError as problem:
                self._outcomes[call] = problem
        outcome: T | RlrunError = self._outcomes[call]
        if isinstance(outcome, RlrunError):
            raise RlrunError(*outcome.findings)
        return outcome


def _source_findings(code: RewardCode, runs_in_this_python: bool) -> list[Finding]:
    return list(check_source(code, runs_in_this_python=runs_in_this_python))
