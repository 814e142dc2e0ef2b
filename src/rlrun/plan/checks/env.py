"""Checks of a portable env: its data, the length of its prompts, and its reward, which a launch tries once."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rlrun.backends.base import Backend, Facts
from rlrun.config.overrides import assignment
from rlrun.config.schema import Run
from rlrun.envs.contents import Contents
from rlrun.envs.reward_code import RewardCode, check_source
from rlrun.findings import Finding, Level, RlrunError, error, finding, needs, note, warning
from rlrun.plan.probe import EnvProbe
from rlrun.store.env import copy_reward

_LOAD_SECONDS = 120.0
_KEY = "env.reward"
_INCLUDE = "It runs from a copy, so name the files that it imports or reads in env.include=[FILE]"


def check(run: Run, backend: Backend, probe: EnvProbe) -> list[Finding]:
    if not run.env.is_portable:
        return []
    found: list[Finding] = []
    for check_part in (_check_data, _check_reward):
        try:
            found += check_part(run, probe)
        except RlrunError as problem:
            found += problem.findings
    layout = backend.layout_for(run)
    if layout and layout.format == "parquet":
        found += filter(None, [probe.missing_extra("pyarrow")])
    should_try = probe.is_launching and all(one.level != "error" for one in found)
    if should_try and (contents := probe.contents(run)):
        found += probe.cached(RewardTrial.findings, RewardTrial.of(run, contents))
    return found


def check_prompt_lengths(run: Run, facts: Facts) -> Iterator[Finding]:
    long = facts.too_long
    if not (facts.env and long and (long.train or long.eval)):
        return
    data, rollout = facts.env.data, run.rollout
    is_trained, is_evaluated = not run.evaluates_only, bool(run.run.eval_every or run.evaluates_only)
    is_most = (is_trained and 2 * long.train > data.train_rows) or (is_evaluated and 2 * long.eval > data.eval_rows)
    is_too_few = is_trained and data.train_rows - long.train < run.algorithm.prompts_per_step <= data.train_rows
    fix, total = [f"rollout.max_prompt_tokens={long.longest}"], long.longest + (rollout.max_response_tokens or 1)
    if rollout.max_total_tokens and rollout.max_total_tokens < total:
        fix.append(f"rollout.max_total_tokens={total}")
    message = (
        f"{long.train:,} of the {data.train_rows:,} training prompts and {long.eval:,} of the {data.eval_rows:,} "
        f"held-out ones have over {long.limit:,} tokens, and would be left out."
    )
    level: Level = "error" if is_most or is_too_few else "warning"
    yield finding(level, "prompts-too-long", message, "rollout.max_prompt_tokens", fix=fix)


def _check_data(run: Run, probe: EnvProbe) -> Iterator[Finding]:
    env, data = run.env, probe.data(run.env)
    if data.eval and (env.held_out or env.split_seed):
        key = "env.held_out" if env.held_out else "env.split_seed"
        message = f"{key} has no effect where there is eval data."
        if env.eval_data:
            yield warning("no-effect", message, key, fix=["env.eval_data=null"])
        else:
            yield warning("no-effect", f"{message} A built-in data set has its own held-out part.", key)
    if data.eval and data.train.prompts and not run.evaluates_only:
        message = (
            f"{len(data.train.prompts):,} of the {len(data.eval.prompts):,} held-out prompts are trained on too, "
            "so eval_reward flatters the model."
        )
        keys, fix = ("env.eval_data", "env.train_data"), ["env.eval_data=null"]
        yield warning("held-out-is-trained-on", message, *keys, fix=fix, otherwise="files that do not overlap")
    if data.held_out:
        message = f"{data.eval_rows:,} of the {data.train.rows:,} rows of {env.train_data} are held out."
        yield note("held-out", f"{message} env.eval_data=FILE trains on all of them.", "env.eval_data")


def _check_reward(run: Run, probe: EnvProbe) -> Iterator[Finding]:
    code = probe.reward(run)
    if code.is_built_in:
        return
    yield from probe.cached(check_source, code, run.backend.python is None)
    # The trial misses an import in a branch that it does not take, or under `except ImportError`.
    main, left_out = code.files[0].path, code.imports.left_out
    if left_out and str(main.parent) not in _search_path(run).split(os.pathsep):
        paths = [*map(Path, run.env.include), *left_out]
        include = [str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path) for path in paths]
        message = (
            f"{main.name} imports {', '.join(path.name for path in left_out)} from its folder, but runs from a copy "
            "that has only env.include."
        )
        yield warning("not-included", message, "env.include", fix=[assignment("env.include", include)])


def _search_path(run: Run) -> str:
    return os.pathsep.join(filter(None, [run.backend.checkout, run.variables.get("PYTHONPATH")]))


@dataclass(frozen=True)
class RewardTrial:
    """One call of the reward on the first row, in the trainer's interpreter if that is on this machine."""

    code: RewardCode
    problem: str
    python: str | None
    """None where the trainer's interpreter is not on this machine."""
    variables: tuple[tuple[str, str], ...]
    timeout: float
    secrets: tuple[str, ...]

    @classmethod
    def of(cls, run: Run, contents: Contents) -> RewardTrial:
        is_elsewhere = run.backend.container or (run.launcher.properties.install_is_remote and run.backend.python)
        python = None if is_elsewhere else shutil.which(run.backend.python or sys.executable)
        folders = _search_path(run)
        variables = run.variables | ({"PYTHONPATH": folders} if folders else {})
        problem, secrets = contents.data.train.first, tuple(run.run.secrets)
        return cls(contents.reward, problem, python, tuple(variables.items()), run.env.reward_timeout, secrets)

    def findings(self) -> list[Finding]:
        # These are slow to import, and only a launch needs them.
        from rlrun.runtime.reward import one_safe_line
        from rlrun.runtime.reward_pool import RewardNotLoadedError

        try:
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as log:
                failure = self._call(copy_reward(self.code, Path(folder)), log)
        except RewardNotLoadedError as problem:
            return [self._not_loaded(one_safe_line(str(problem), self.secrets), lacks_module=problem.lacks_module)]
        except OSError as problem:
            return [warning("reward-not-tried", f"The reward could not be tried here: {problem}.", _KEY)]
        if failure is None:
            return []
        rule = "It must return a finite number, or a dict with one under `score`, whatever the response."
        if re.match("raised (FileNotFound|ModuleNotFound)Error", failure):
            rule = f"{_INCLUDE}."
        subject = f"{self.code.files[0].path}:{self.code.function}"
        return [self._failed(f"Tried on the first row, with its answer as the response, {subject} {failure}. {rule}")]

    def _call(self, file: Path, log: IO[str]) -> str | None:
        from rlrun.runtime.reward import describe_failure
        from rlrun.runtime.reward_pool import Function, Worker

        options = {"load_timeout": _LOAD_SECONDS, "stderr": log, "env": os.environ | dict(self.variables)}
        function = Function(file, self.code.function, self.code.imports.package)
        worker = Worker(self.python or sys.executable, function, self.timeout, **options)  # type: ignore[arg-type]
        answer, *_ = json.loads(self.problem)
        try:
            reply = worker.call(answer if isinstance(answer, str) else json.dumps(answer), self.problem)
        finally:
            worker.close()
        if "failure" not in reply:
            return None
        log.seek(0)
        stuck = re.search(rf'File "{re.escape(str(file.parent))}/(.+)", line (\d+) in', log.read())
        place = f", at {stuck[1]}, line {stuck[2]}" if stuck else ""
        return describe_failure(reply, self.timeout, self.secrets).rstrip(".") + place

    def _not_loaded(self, what: str, *, lacks_module: bool) -> Finding:
        what = what.rstrip(".")
        if lacks_module and self.python is None:
            return note("reward-not-tried", f"The trainer's interpreter is not on this machine. In this one: {what}.")
        if lacks_module and self.code.is_built_in:
            command = shlex.join([str(self.python), "-m", "pip", "install", "math-verify"])
            return needs("missing-extra", f"env.reward=math needs math-verify beside the trainer. Run: {command}", _KEY)
        message = f"{_KEY} is {self.code.files[0].path}. {what}."
        if lacks_module:
            message += f" {_INCLUDE}, and install packages for {self.python}."
        elif "FileNotFoundError" in what:
            message += f" {_INCLUDE}."
        return self._failed(message)

    def _failed(self, message: str) -> Finding:
        if self.python is None:
            return warning("bad-reward", f"{message} This was not the trainer's interpreter, so it may yet work.", _KEY)
        return error("bad-reward", message, _KEY)
