"""Trying a reward on one row, in the trainer's interpreter if that is on this machine."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from rlrun.config.schema import Run
from rlrun.envs.data import as_response
from rlrun.envs.reward_code import RewardCode
from rlrun.findings import Finding, error, needs, note, warning
from rlrun.store.env import copy_code

if TYPE_CHECKING:
    from rlrun.runtime.reward_pool import Pool

_LOAD_SECONDS = 120.0
_KEY = "env.reward"
_PACKAGES = {"math": "math-verify", "reasoning_gym": "reasoning-gym"}
INCLUDE = "It runs from a copy, so name the files that it imports or reads in env.include=[FILE]"
_RULE = "It must return a finite number, or a dict with one under `score`, whatever the response."
_RIGHT, _PLAIN = "the right answer", "a plain reply"
"""The reward must not fail on the first response, which is the plain one where rows have no answer."""


class Trial(NamedTuple):
    """A response, and what the reward made of it."""

    kind: str
    """What the response is, unless the user gave it."""
    response: str
    score: float | None
    parts: dict[str, float]
    failure: str | None


def search_path(run: Run) -> str:
    return os.pathsep.join(filter(None, [run.backend.checkout, run.variables.get("PYTHONPATH")]))


class Interpreter(NamedTuple):
    """How the trainer would run the user's code."""

    python: str | None
    """None where the trainer's interpreter is not on this machine."""
    variables: tuple[tuple[str, str], ...]
    secrets: tuple[str, ...]

    @classmethod
    def of(cls, run: Run) -> Interpreter:
        is_elsewhere = run.backend.container or (run.launcher.properties.install_is_remote and run.backend.python)
        python = None if is_elsewhere else shutil.which(run.backend.python or sys.executable)
        folders = search_path(run)
        variables = tuple((run.variables | ({"PYTHONPATH": folders} if folders else {})).items())
        return cls(python, variables, tuple(run.run.secrets))


def row_in_words(row: int, name: str) -> str:
    return (f"row {row}" if row else "the first row") + (f" of {name}" if name else "")


@dataclass(frozen=True)
class RewardTrial:
    """A reward, and a row to try it on."""

    code: RewardCode
    problem: str
    other_answer: str | None
    """That of a row whose answer differs, as a response."""
    where: str
    """The row, in words."""
    interpreter: Interpreter
    timeout: float

    @classmethod
    def of(
        cls, run: Run, code: RewardCode, problem: str, other_answer: str | None, row: int = 0, name: str = ""
    ) -> RewardTrial:
        return cls(code, problem, other_answer, row_in_words(row, name), Interpreter.of(run), run.env.reward_timeout)

    def findings(self) -> list[Finding]:
        return self.run()[1]

    def run(self, responses: Sequence[str] = (), prefix: str = "") -> tuple[list[Trial], list[Finding]]:
        """Grade these responses after `prefix`, or else the right answer and some wrong ones."""
        # These are slow to import, and a dry run has no use for them.
        from rlrun.runtime.reward import one_safe_line
        from rlrun.runtime.reward_pool import RewardNotLoadedError

        asked = [("", response) for response in responses] or self._usual_responses()
        try:
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("a+", errors="replace") as log:
                trials = list(
                    self._grade(asked, prefix if responses else "", copy_code(self.code.files, Path(folder)), log)
                )
        except RewardNotLoadedError as problem:
            what = one_safe_line(str(problem), self.interpreter.secrets)
            return [], [self._not_loaded(what, lacks_module=problem.lacks_module)]
        except OSError as problem:
            return [], [warning("reward-not-tried", f"The reward could not be tried here: {problem}.", _KEY)]
        return trials, [*self._failures(trials), *self._confusions(trials)]

    def _usual_responses(self) -> list[tuple[str, str]]:
        answer, _, prompt = json.loads(self.problem)
        usual = {_PLAIN: "I do not know."} if answer is None else {_RIGHT: as_response(answer)}
        usual |= {"an empty reply": "", "the prompt echoed": prompt}
        usual |= {} if self.other_answer is None else {"another row's answer": self.other_answer}
        return list(usual.items())

    def _grade(self, asked: Sequence[tuple[str, str]], prefix: str, file: Path, log: IO[str]) -> Iterator[Trial]:
        from rlrun.runtime.reward import describe_failure

        pool = self._pool(file, log)
        try:
            for kind, response in asked:
                log.truncate(0)
                reply = pool.call(prefix + response, self.problem)
                if "failure" not in reply:
                    yield Trial(kind, response, reply["score"], reply["extras"], None)
                    continue
                log.seek(0)
                stuck = re.search(rf'File "{re.escape(str(file.parent))}/(.+)", line (\d+) in', log.read())
                place = f", at {stuck[1]}, line {stuck[2]}" if stuck else ""
                failure = describe_failure(reply, self.timeout, self.interpreter.secrets).rstrip(".") + place
                yield Trial(kind, response, None, {}, failure)
                if kind in (_RIGHT, _PLAIN):  # The others would only fail as slowly.
                    return
        finally:
            pool.close()

    def _pool(self, file: Path, log: IO[str]) -> Pool:
        from rlrun.runtime.reward_pool import Function, Pool, Worker

        function = Function(file, self.code.function, self.code.imports.package)
        python = self.interpreter.python or sys.executable
        variables = os.environ | dict(self.interpreter.variables)
        return Pool(
            lambda: Worker(python, function, self.timeout, load_timeout=_LOAD_SECONDS, stderr=log, env=variables), 1
        )

    def _failures(self, trials: Sequence[Trial]) -> Iterator[Finding]:
        failed = next((trial for trial in trials if trial.failure), None)
        if failed is None:
            return
        rule = f"{INCLUDE}." if re.match("raised (FileNotFound|ModuleNotFound)Error", str(failed.failure)) else _RULE
        subject = f"{self.code.files[0].path}:{self.code.function} {failed.failure}. {rule}"
        if failed.kind in (_RIGHT, _PLAIN):
            response = "its answer as the response" if failed.kind == _RIGHT else _PLAIN
            yield self._failed(f"Tried on {self.where}, with {response}, {subject}")
        else:
            yield warning(
                "reward-fails", f"Tried on {self.where}, with {failed.kind or 'your response'}, {subject}", _KEY
            )

    def _confusions(self, trials: Sequence[Trial]) -> Iterator[Finding]:
        right, *others = trials
        if right.kind != _RIGHT or right.score is None:
            return
        if as_good := [one for one in others if one.score is not None and one.score >= right.score]:
            listed = ", ".join(f"{trial.kind} ({trial.score:g})" for trial in as_good)
            message = f"On {self.where}, the reward gives the right answer {right.score:g}, and no less to {listed}."
            if len(as_good) == len(others):
                message += " That is as it should be only if it wants more than the bare answer, such as tags."
            yield warning("reward-cannot-tell", f"{message} `rlrun try --response TEXT` grades any response.", _KEY)

    def _not_loaded(self, what: str, *, lacks_module: bool) -> Finding:
        what = what.rstrip(".")
        if lacks_module and self.interpreter.python is None:
            return note("reward-not-tried", f"The trainer's interpreter is not on this machine. In this one: {what}.")
        if lacks_module and self.code.is_built_in:
            package = _PACKAGES[self.code.name]
            command = shlex.join([str(self.interpreter.python), "-m", "pip", "install", package])
            message = f"env.reward={self.code.name} needs {package} beside the trainer. Run: {command}"
            return needs("missing-extra", message, _KEY)
        message = f"{_KEY} is {self.code.files[0].path}. {what}."
        if lacks_module:
            message += f" {INCLUDE}, and install packages for {self.interpreter.python}."
        elif "FileNotFoundError" in what:
            message += f" {INCLUDE}."
        return self._failed(message)

    def _failed(self, message: str) -> Finding:
        if self.interpreter.python is None:
            return warning("bad-reward", f"{message} This was not the trainer's interpreter, so it may yet work.", _KEY)
        return error("bad-reward", message, _KEY)
