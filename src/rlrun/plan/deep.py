"""Asking a run's own framework, in its interpreter: for `rlrun doctor`, and for `--deep`."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlrun import backends
from rlrun.findings import Finding, error, note, warning
from rlrun.plan.probe import install_of
from rlrun.runtime import environment, inspection
from rlrun.runtime.reward import one_safe_line
from rlrun.store.job import Job
from rlrun.store.launch_spec import apptainer_command, container_runtime


def check(jobs: Sequence[Job]) -> dict[str, list[Finding]]:
    """By run id."""
    by_install = defaultdict(list)
    for job in jobs:
        by_install[install_of(job.run), job.command.variables.get("PYTHONPATH")].append(job)
    found = {}
    for alike in by_install.values():
        for job, verdict in zip(alike, _verdicts(alike), strict=True):
            found[job.id] = list(_findings(job, verdict))
    return found


def _verdicts(jobs: Sequence[Job]) -> list[Mapping[str, Any] | None]:
    if (inspector := backends.get(jobs[0].run.backend.name).inspector) is None:
        return [None] * len(jobs)
    try:
        return list(ask(jobs[0], inspector, {"cases": [_case(job) for job in jobs]})["verdicts"])
    except NoAnswerError as problem:
        return [{"unchecked": str(problem)}] * len(jobs)


def _case(job: Job) -> dict[str, Any]:
    run, command = job.run, job.command
    return {
        "entrypoint": command.entrypoint,
        "args": command.args,
        "variables": dict(command.variables),
        "directory": command.directory,
        "checkout": run.backend.checkout,
        "version": run.backend.version,
        "nodes": run.hardware.nodes,
        "gpus_per_node": run.hardware.gpus_per_node,
    }


def _findings(job: Job, verdict: Mapping[str, Any] | None) -> Iterator[Finding]:
    title = backends.get(job.run.backend.name).title
    if verdict is None:
        yield note("deep-not-run", f"--deep has no parser to ask for {title}; the usual checks are all that there is.")
    elif "unchecked" in verdict:
        reason = in_one_line(verdict["unchecked"], job)
        message = f"{title} could not be asked: {reason}. `rlrun doctor` checks the install."
        yield warning("deep-not-run", message, "backend.python")
    elif "refused" in verdict:
        reason = in_one_line(verdict["refused"], job)
        message = f"Your {title} refuses this run: {reason}. `rlrun explain` shows which key each argument comes from."
        yield error("refused-by-framework", message)
    else:
        for remark in verdict["remarks"]:
            yield warning("ignored-by-framework", f"{in_one_line(remark, job)}.")
        yield note("deep-passed", f"Your {title}'s own parser accepts the command.")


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
