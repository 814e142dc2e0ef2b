"""Questions for a run's own framework, which its backend's inspector answers in that framework's interpreter."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlrun.runtime import environment, inspection
from rlrun.runtime.reward import one_safe_line
from rlrun.store.job import Job
from rlrun.store.recipe import apptainer_command, container_runtime

_START_SECONDS, _SECONDS_A_CASE = 600, 10


class NoAnswerError(Exception):
    """Its text completes "The framework could not be asked: ..."."""


def obstacle(job: Job) -> str | None:
    """Why the framework is out of this machine's reach."""
    settings = job.run.backend
    if container_runtime(job.run) == "pyxis":
        return f"{settings.container} runs only in a SLURM job"
    if settings.container and not shutil.which("apptainer"):
        return "apptainer is not on this machine"
    if settings.python is None:
        return "backend.python is not set"
    if not settings.container and not shutil.which(settings.python):
        return f"{settings.python} is not on this machine"
    return None


def ask(job: Job, inspector: Path, question: Mapping[str, Any]) -> dict[str, Any]:
    if reason := obstacle(job):
        raise NoAnswerError(reason)
    with tempfile.TemporaryDirectory(prefix="rlrun-") as temporary:
        folder = Path(temporary)
        # A container then needs to see only this one folder of rlrun's.
        code = shutil.copytree(inspector.parent, folder / "code", ignore=shutil.ignore_patterns("__pycache__"))
        driver = shutil.copy(inspection.__file__, folder)
        asked, answered, empty = folder / "question.json", folder / "answer.json", folder / "work"
        asked.write_text(json.dumps(question))
        empty.mkdir()
        seconds = _START_SECONDS + _SECONDS_A_CASE * len(question.get("cases", ()))
        output = _call(job, [str(driver), str(code / inspector.name), str(asked), str(answered)], empty, seconds)
        try:
            answer: dict[str, Any] = json.loads(answered.read_bytes())
        except (OSError, ValueError):
            answer = {"problem": output}
    if "problem" in answer:
        raise NoAnswerError(in_one_line(answer["problem"], job))
    return answer


def in_one_line(text: str, job: Job) -> str:
    return one_safe_line(text, job.run.run.secrets).rstrip(".")


def _call(job: Job, arguments: list[str], directory: Path, seconds: int) -> str:
    """How it ended, for when it leaves no answer."""
    python = str(job.run.backend.python)
    variables = {**os.environ, **environment.activation(python), **job.command.variables, "HF_HUB_OFFLINE": "1"}
    # A pipe would stay open for as long as any process that the framework leaves behind.
    complaints = directory.parent / "stderr"
    try:
        with complaints.open("wb") as stderr:
            status = subprocess.call(
                [*apptainer_command(job.run, directory.parent), python, *arguments],
                cwd=directory,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                timeout=seconds,
            )
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {seconds} s"
    except OSError as problem:
        return f"{python} cannot be run ({problem.strerror})"
    last_words = complaints.read_text(errors="replace").strip().rpartition("\n")[2]
    return f"{python} exited with status {status}{': ' * bool(last_words)}{last_words}"
