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
from rlrun.backends.framework import SHARED_ADAPTER_FOLDER
from rlrun.findings import Finding, error, note, warning
from rlrun.plan.install import install_of
from rlrun.runtime import environment, inspection
from rlrun.runtime.reward import one_safe_line
from rlrun.store.job import Job
from rlrun.store.launch_spec import apptainer_command, container_runtime

_START_SECONDS, _SECONDS_A_CASE = 600, 10


class NoAnswerError(Exception):
    """A failure to ask a framework. Its text completes "The framework could not be asked: ..."."""


def check(jobs: Sequence[Job]) -> dict[str, list[Finding]]:
    """Check each job with its framework's parser, in one process for each install. Return the findings by run id."""
    by_install = defaultdict(list)
    for job in jobs:
        by_install[install_of(job.run, job.run.backend.version), job.command.variables.get("PYTHONPATH")].append(job)
    found: dict[str, list[Finding]] = {}
    for group in by_install.values():
        backend = backends.get(group[0].run.backend.name)
        if backend.inspector is None:
            message = f"--deep has no parser to ask for {backend.title}; the usual checks are all that there is."
            found |= {job.id: [note("deep-not-run", message)] for job in group}
            continue
        for job, verdict in zip(group, _verdicts(group, backend.inspector), strict=True):
            found[job.id] = list(_findings(job, verdict, backend.title))
    return found


def why_unreachable(job: Job) -> str | None:
    """Say why the framework cannot be run on this machine, or return None if it can."""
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
    if reason := why_unreachable(job):
        raise NoAnswerError(reason)
    with tempfile.TemporaryDirectory(prefix="rlrun-") as temporary:
        folder = Path(temporary)
        # A container then needs to see only this one folder of rlrun's.
        code = shutil.copytree(inspector.parent, folder / "code", ignore=shutil.ignore_patterns("__pycache__"))
        for module in SHARED_ADAPTER_FOLDER.glob("*.py"):
            shutil.copy(module, code)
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


def _verdicts(jobs: Sequence[Job], inspector: Path) -> list[Mapping[str, Any]]:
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


def _findings(job: Job, verdict: Mapping[str, Any], title: str) -> Iterator[Finding]:
    if "unchecked" in verdict:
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


def _call(job: Job, arguments: list[str], directory: Path, seconds: int) -> str:
    """Run the framework's interpreter, and say how it ended, in case it leaves no answer."""
    python = str(job.run.backend.python)
    variables = {**os.environ, **environment.activation(python), **job.command.variables, "HF_HUB_OFFLINE": "1"}
    # A pipe would stay open for as long as any process that the framework leaves behind.
    stderr_file = directory.parent / "stderr"
    try:
        with stderr_file.open("wb") as stderr:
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
    last_line = stderr_file.read_text(errors="replace").strip().rpartition("\n")[2]
    ending = f"{python} exited with status {status}"
    return f"{ending}: {last_line}" if last_line else ending
