"""Writing a run folder, and loading its job again. After this, the run depends on no config file."""

from __future__ import annotations

import contextlib
import importlib.metadata
import io
import json
import os
import platform
import shlex
import subprocess
import sys
import time
import uuid
import zipfile
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import rlrun
from rlrun import runtime
from rlrun.backends.base import Argument, Command, Facts
from rlrun.findings import RlrunError, error
from rlrun.runtime.files import try_lock, write_atomically
from rlrun.runtime.image_check import CHECKED_FILE
from rlrun.runtime.launch_spec import LAUNCH_SPEC_FILE, SCRIPT_FILE
from rlrun.runtime.limits import Limits, Stop, SweepLimits
from rlrun.runtime.secrets import SECRETS_FILE
from rlrun.runtime.state import CANCEL_FILE, LOCK_FILE, State, Submission, read_state, write_state, write_submission
from rlrun.store.base_model import cache_of
from rlrun.store.checkpoints import read_parent
from rlrun.store.env import write_env
from rlrun.store.folder import FORMAT_VERSION, HeldOut, RunFolder
from rlrun.store.image import write_image_check
from rlrun.store.inheritance import arrange_import, has_inherited, inherit
from rlrun.store.job import Job
from rlrun.store.launch_spec import launch_spec_of
from rlrun.store.layout import RECORD_FILE, set_aside_name
from rlrun.store.submissions import QUEUE_FILE, writing_to
from rlrun.store.sweeps import join_sweep

_RECORDED_PACKAGES = ("hydra-core", "torch", "transformers", "peft")
RUNTIME_FILE = "runtime.pyz"

_SUPERVISOR = """\
#!/bin/sh
# Trains run {id}, resuming from its last checkpoint. The output goes to logs/.
set -e
rlrun_dir={folder}
if ! [ "$(dirname "$0")" -ef "$rlrun_dir" ]; then
  echo "This run folder was moved or copied, and its command names the old place. Repeat its train command." >&2
  exit 2
fi
[ ! -f "$rlrun_dir/{secrets}" ] || . "$rlrun_dir/{secrets}"
{cache}# Any Python from 3.10 on will do, and a node may lack the first.
rlrun_python=$({find_python} || echo python3)
case $1 in
  --node | --python) ;;
  *) exec "$rlrun_python" -I "$rlrun_dir/{runtime}" --run-dir="$rlrun_dir" "$@" ;;
esac

# The supervisor comes back here on each node, for each attempt.
"""
_RAY_WORKER = """\
# So do Ray's workers, for these variables.
if [ "$1" = --python ]; then
  rlrun_attempt=--attempt=$2; shift 2
  exec "$rlrun_python" -I "$rlrun_dir/{runtime}" --run-dir="$rlrun_dir" --worker "$rlrun_attempt" -- {python} "$@"
fi
"""


def freeze(
    job: Job, *, fresh: bool, submission: Submission | None = None, queue: str = "", stop: Stop | None = None
) -> Literal["ready", "finished", "busy"]:
    """Make the job's folder ready to run, or with `stop` to wait, unless it needs no training or has another owner."""
    folder = job.directory
    enrol(job)
    with writing_to(folder):
        if (lock := try_lock(folder / LOCK_FILE)) is None:
            return "busy"
        with lock:
            state = read_state(folder)
            if fresh and (state.attempt or job.command.marker.saved_step(folder) or has_inherited(folder)):
                folder.rename(set_aside_name(folder))
                return freeze(job, fresh=False, submission=submission, queue=queue, stop=stop)
            if is_left_alone(job):
                return "finished"
            if job.limits.until and (folder / CANCEL_FILE).exists():  # Only the user's own command undoes that.
                write_state(folder, replace(state, state="cancelled", reason=None, stopped_by=None))
                return "finished"
            job = replace(job, finished=finished_lengths(folder))
            inherit(job)
            (folder / QUEUE_FILE).unlink(missing_ok=True)
            if queue:
                write_atomically(folder / QUEUE_FILE, queue)
            write_submission(folder, submission)
            state = State(
                "pending",
                state.attempt,
                save_every=state.save_every if job.limits.until else None,
                seconds=state.seconds,
            )
            write_state(folder, state)
            job.limits.write(folder)
            for stale in (CANCEL_FILE, SECRETS_FILE, CHECKED_FILE):
                (folder / stale).unlink(missing_ok=True)
            if not job.is_frozen:
                write_env(job)
                arrange_import(job)
                write_image_check(job)
                write_atomically(folder / RUNTIME_FILE, _runtime_archive())
                write_atomically(folder / LAUNCH_SPEC_FILE, json.dumps(asdict(launch_spec_of(job)), indent=1) + "\n")
                write_atomically(folder / SCRIPT_FILE, script(job), mode=0o777)
                write_atomically(folder / RECORD_FILE, json.dumps(_record(job), indent=1) + "\n")
            if stop:
                write_state(folder, replace(state, state="stopped", stopped_by=stop.by, reason=stop.reason))
    return "ready"


def enrol(job: Job) -> None:
    """Create a job's folder and add it to its sweep, which it belongs to even if it needs no training."""
    with writing_to(job.directory):
        job.directory.mkdir(parents=True, exist_ok=True)
        for sweep in filter(None, [job.sweep, *job.joins]):
            join_sweep(job.directory, sweep)
        if job.sweep_limits and job.sweep_limits.gpu_hours:  # A run that is under way counts against it too.
            replace(Limits.read(job.directory), sweep=job.limits.sweep).write(job.directory)


def hand_over_secrets(job: Job) -> None:
    """Write the secrets for a job that does not inherit this environment. The file is removed when the run ends."""
    if names := job.run.run.secrets:
        lines = "".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in names)
        with writing_to(job.directory):
            write_atomically(job.directory / SECRETS_FILE, lines, mode=0o600)


def finished_lengths(run_dir: Path) -> list[int]:
    """Return the lengths at which the run has been done, whether or not their checkpoints are still there."""
    try:
        record = RunFolder(run_dir).read()
    except RlrunError:
        return []
    length = record.marker.saved_step(run_dir) or record.steps
    is_done = length > 0 and read_state(run_dir).state == "done"
    return sorted({*record.finished, length} if is_done else set(record.finished))


def is_left_alone(job: Job) -> bool:
    return has_reached_its_end(job) or stays_stopped(job)


def stays_stopped(job: Job) -> bool:
    """Return whether the run was stopped by a limit that the job still has."""
    sweep = job.sweep_limits
    match read_state(job.directory).stopped_by:
        case "rule":
            return job.limits.rule_met(job.directory) is not None
        case "budget" | "halt":
            return sweep is not None and sweep.is_spent
        case "halving" if sweep and sweep.halving and job.limits.until is None:  # No round has called it back.
            with contextlib.suppress(RlrunError):
                return RunFolder(job.directory).read().steps >= job.facts.steps
    return False


def has_reached_its_end(job: Job) -> bool:
    """Return whether the job has its length. Asking for fewer steps than are saved keeps the longer run."""
    is_done, steps = read_state(job.directory).state == "done", job.facts.steps
    if job.is_frozen:
        return is_done
    if steps > job.command.marker.saved_step(job.directory) and job.command.marks_last_step:
        return steps <= max(finished_lengths(job.directory), default=0)
    try:
        frozen = RunFolder(job.directory).read()
    except RlrunError:
        return False
    if job.run.evaluates_only:
        return is_done
    if not steps:  # Only the framework can count its epochs.
        return is_done and (frozen.run.run.epochs or 0) >= (job.run.run.epochs or 1)
    if not job.command.marks_last_step:
        return is_done and frozen.steps >= steps
    return is_done or frozen.steps > steps


def script(job: Job) -> str:
    command, python = job.command, shlex.quote(job.command.runner[0])
    pythons = dict.fromkeys(filter(None, [sys.executable, job.run.backend.python]))
    text = _SUPERVISOR.format(
        id=job.id,
        folder=shlex.quote(str(job.directory)),
        find_python=" || ".join(f"command -v {shlex.quote(path)}" for path in pythons),
        secrets=SECRETS_FILE,
        cache=_cache(job),
        runtime=RUNTIME_FILE,
    )
    text += f"cd {shlex.quote(command.directory)}\n"
    text += "".join(f"export {name}={shlex.quote(value)}\n" for name, value in command.variables.items())
    if command.starts == "ray" and job.run.launcher.properties.has_ray_cluster:
        text += _RAY_WORKER.format(python=python, runtime=RUNTIME_FILE)
    node_python = python if job.run.backend.container else '"$rlrun_python"'
    lines = [
        f'exec {node_python} -I "$rlrun_dir/{RUNTIME_FILE}" --run-dir="$rlrun_dir" "$@" --',
        shlex.join([*command.runner, command.entrypoint]),
        *(shlex.join(argument.words) for argument in command.arguments),
    ]
    return text + " \\\n  ".join(lines) + "\n"


def load_jobs(folders: Iterable[RunFolder]) -> list[Job]:
    """Load runs with their sweeps' limits. Which round a run is in is for its halving to say."""
    read = cache(SweepLimits.read)
    jobs = map(load_job, folders)
    return [replace(job, limits=replace(job.limits, until=None), sweep_limits=read(job.limits.sweep)) for job in jobs]


def load_job(folder: RunFolder) -> Job:
    record = folder.read()
    saved, home = record.saved, Path(record.run.run.root, record.id)
    if not (os.path.exists(home) and home.samefile(folder.path)):
        message = (
            f"{folder.path} was frozen as {home}, and its command names that place. "
            "Move it back, or repeat its `train` command with run.root=PATH."
        )
        raise RlrunError(error("moved-run-folder", message))
    command = Command(
        runner=saved["command"][: -len(saved["args"]) - 1],
        entrypoint=saved["entrypoint"],
        arguments=[Argument(tuple(saved["args"]))],
        variables=saved["variables"],
        directory=saved["workdir"],
        marker=record.marker,
        starts=saved["starts"],
    )
    facts = Facts(record.steps, None, record.digests, id_covers_install=record.id_covers_install)
    fields = record.id, record.name, home, record.run, facts, command, saved["overrides"]
    return Job(*fields, is_frozen=True, parent=read_parent(home), pins=record.pins, limits=Limits.read(home))


def _record(job: Job) -> dict[str, Any]:
    env, too_long = job.facts.env, job.facts.too_long
    return {
        "format_version": FORMAT_VERSION,
        **job.to_json(),
        "composition": job.composition(),
        "marker": asdict(job.command.marker),
        "digests": dict(job.facts.digests),
        "id_covers_install": job.facts.id_covers_install,
        "pins": {key: asdict(pin) for key, pin in job.pins.items()},
        "held_out": env and asdict(HeldOut(env.data.held_out_digest, len(too_long.eval) if too_long else None)),
        "finished": list(job.finished),
        "frozen": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "training": _training(job),
        "versions": _versions(),
        "git": _git_state(Path.cwd()),
    }


def _training(job: Job) -> str | None:
    try:
        return RunFolder(job.directory).read().training
    except RlrunError:
        return None if job.command.marker.saved_step(job.directory) else uuid.uuid4().hex


@cache
def _runtime_archive() -> bytes:
    """Pack the `runtime` package as a zip application, so that upgrading rlrun changes no frozen run."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("__main__.py", "from rlrun.runtime.main import main\n\nmain()\n")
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
    """Return the state of the repository that `train` was started in, which holds the user's config files."""

    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True, timeout=10).stdout

    try:
        commit = git("rev-parse", "HEAD").decode().strip()
        return {"commit": commit, "dirty": bool(git("status", "--porcelain", "--untracked-files=no"))}
    except (OSError, subprocess.SubprocessError):
        return None


def _cache(job: Job) -> str:
    # A container, and a job under `--export=NONE`, would look elsewhere than the launch has downloaded to.
    if (cache := cache_of(job.run)) is None:
        return ""
    places, whose, test = cache.variables(), "unless someone else resumes it", '[ -O "$0" ]'
    if job.run.launcher.properties.has_ray_cluster:
        del places["HF_HOME"], places["HF_TOKEN_PATH"]  # Ray's user may be another, who cannot read the token.
        whose = "unless this node has its own, or cannot use it"
        test = f'[ -z "$HF_HOME$HF_HUB_CACHE" ] && [ -w {shlex.quote(str(cache.models))} ]'
    exports = " ".join(f"{name}={shlex.quote(path)}" for name, path in places.items())
    return f"# The download cache of the run's launch, {whose}.\nif {test}; then\n  export {exports}\nfi\n"
