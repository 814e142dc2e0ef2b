"""One call of the reward before a launch, as a node will make it: from a copy, in the trainer's interpreter."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rlrun.config.schema import Run
from rlrun.envs.contents import Contents
from rlrun.envs.reward_code import RewardCode
from rlrun.findings import Finding, error, needs, note, warning
from rlrun.store.env import copy_reward

_LOAD_SECONDS = 120.0
_KEY = "env.reward"
_INCLUDE = "It runs from a copy, so name the files that it imports or reads in env.include=[FILE]"


def search_path(run: Run) -> str:
    return os.pathsep.join(filter(None, [run.backend.checkout, run.variables.get("PYTHONPATH")]))


@dataclass(frozen=True)
class Trial:
    code: RewardCode
    problem: str
    python: str | None
    """None where the trainer's interpreter is not on this machine."""
    variables: tuple[tuple[str, str], ...]
    timeout: float
    secrets: tuple[str, ...]

    @classmethod
    def of(cls, run: Run, contents: Contents) -> Trial:
        is_elsewhere = run.backend.container or (run.launcher.name == "ray" and run.backend.python)
        python = None if is_elsewhere else shutil.which(run.backend.python or sys.executable)
        variables = run.variables | ({"PYTHONPATH": folders} if (folders := search_path(run)) else {})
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
        fix = f"{_INCLUDE}, and install packages for {self.python}." if lacks_module else f"{_INCLUDE}."
        is_missing_a_file = lacks_module or "FileNotFoundError" in what
        return self._failed(f"{_KEY} is {self.code.files[0].path}. {what}. {fix if is_missing_a_file else ''}".strip())

    def _failed(self, message: str) -> Finding:
        if self.python is None:
            return warning("bad-reward", f"{message} This was not the trainer's interpreter, so it may yet work.", _KEY)
        return error("bad-reward", message, _KEY)
