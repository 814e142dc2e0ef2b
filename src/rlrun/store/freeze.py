"""Writing a run folder. After this, the run depends on no config file."""

from __future__ import annotations

import contextlib
import importlib.metadata
import io
import json
import platform
import shlex
import subprocess
import sys
import time
import zipfile
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, Literal

import rlrun
from rlrun import runtime
from rlrun.findings import RlrunError, error
from rlrun.runtime.files import try_lock, write_atomically
from rlrun.runtime.state import LOCK_FILE, State, read_state, write_state
from rlrun.store.folder import FORMAT_VERSION, RECORD_FILE, SCRIPT_FILE, RunFolder
from rlrun.store.job import Job
from rlrun.store.sweeps import join_sweep

RUNTIME_FILE = "runtime.pyz"
_RECORDED_PACKAGES = ("hydra-core", "torch", "transformers", "peft")
_SCRIPT_HEADER = """\
#!/bin/sh
# Trains run {id}, going on from its last checkpoint. The output goes to logs/.
set -e
if ! [ "$(dirname "$0")" -ef {folder} ]; then
  echo "This run folder was moved or copied, and its command names the old place. Repeat its train command." >&2
  exit 2
fi
"""


def freeze(job: Job, *, fresh: bool) -> Literal["ready", "finished", "busy"]:
    """Make the job's folder ready to run, unless it has already reached its end or has another owner."""
    try:
        return _freeze(job, fresh)
    except OSError as problem:
        message = f"{job.directory} cannot be written: {problem.strerror}. Free some space, or add run.root=PATH."
        raise RlrunError(error("unwritable-root", message, "run.root")) from problem


def _freeze(job: Job, fresh: bool) -> Literal["ready", "finished", "busy"]:
    folder = job.directory
    folder.mkdir(parents=True, exist_ok=True)
    if job.sweep:
        join_sweep(folder, job.sweep)
    lock = try_lock(folder / LOCK_FILE)
    if lock is None:
        return "busy"
    with lock:
        state, saved = read_state(folder), job.command.marker.saved_step(folder)
        if fresh and (state.attempt or saved):
            folder.rename(_unused_name(folder))
            return _freeze(job, fresh=False)
        if _has_reached(job, saved, state):
            return "finished"
        write_atomically(folder / RUNTIME_FILE, _runtime_archive())
        write_atomically(folder / SCRIPT_FILE, script(job), mode=0o777)
        write_atomically(folder / RECORD_FILE, json.dumps(_record(job), indent=1) + "\n")
        write_state(folder, State("pending", state.attempt))
    return "ready"


def script(job: Job) -> str:
    """`run.sh`: launchers start it, and so can a person."""
    command, marker = job.command, job.command.marker
    supervisor = [sys.executable, "-I", str(job.directory / RUNTIME_FILE)]
    options = [f"--run-dir={job.directory}", f"--steps={job.facts.steps}"]
    options += [
        f"--marker={marker.file}",
        f"--marker-units={marker.units_per_step}",
        f"--marker-offset={marker.offset}",
    ]
    lines = [
        f"exec {shlex.join(supervisor)}",
        f'{shlex.join(options)} "$@" --',
        shlex.join([*command.runner, command.entrypoint]),
        *(shlex.join(argument.words) for argument in command.arguments),
    ]
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in command.variables.items())
    header = _SCRIPT_HEADER.format(id=job.id, folder=shlex.quote(str(job.directory)))
    return f"{header}cd {shlex.quote(command.directory)}\n{exports}" + " \\\n  ".join(lines) + "\n"


def _record(job: Job) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        **job.to_json(),
        "marker": asdict(job.command.marker),
        "digests": dict(job.facts.digests),
        "frozen": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "versions": _versions(),
        "git": _git_state(Path.cwd()),
    }


def _has_reached(job: Job, saved: int, state: State) -> bool:
    """A request for fewer steps than are saved leaves the longer run as it is."""
    if not 0 < job.facts.steps <= saved:
        return False
    try:
        frozen_steps = RunFolder(job.directory).read().steps
    except RlrunError:
        return False
    return state.state == "done" or frozen_steps > job.facts.steps


def _unused_name(folder: Path) -> Path:
    number = 1
    while (name := folder.with_name(f"{folder.name}.old{number}")).exists():
        number += 1
    return name


@cache
def _runtime_archive() -> bytes:
    """The `runtime` package as a zip application, so that upgrading rlrun changes no frozen run."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("__main__.py", "from rlrun.runtime.supervisor import main\n\nmain()\n")
        archive.writestr("rlrun/__init__.py", "")
        for source in sorted(Path(runtime.__file__).parent.glob("*.py")):
            archive.writestr(f"rlrun/runtime/{source.name}", source.read_bytes())
    return buffer.getvalue()


@cache
def _versions() -> dict[str, str]:
    versions = {"rlrun": rlrun.__version__, "python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


@cache
def _git_state(folder: Path) -> dict[str, Any] | None:
    """Of the repository that `train` was started in, which holds the user's config files."""

    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True, timeout=10).stdout

    try:
        commit = git("rev-parse", "HEAD").decode().strip()
        return {"commit": commit, "dirty": bool(git("status", "--porcelain", "--untracked-files=no"))}
    except (OSError, subprocess.SubprocessError):
        return None
