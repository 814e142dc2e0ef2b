"""Freezing a run's env: its data, its reward with the code that runs it, and its backend's adapters."""

from __future__ import annotations

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

from rlrun import backends, runtime
from rlrun.config.schema import Run
from rlrun.envs.layout import ENV_FOLDER
from rlrun.envs.reward_code import RewardCode, file_digest
from rlrun.findings import RlrunError, error
from rlrun.runtime.files import write_atomically
from rlrun.store.data import link_data
from rlrun.store.job import Job
from rlrun.store.layout import CODE_FOLDER

_RUNNER_PACKAGE = "rlrun_reward"
_RUNNER_MODULES = ("reward", "reward_pool", "reward_worker", "reward_failures", "files", "secrets")
_RUNNER_INIT = "from .reward import Result, score, score_async\n"


def write_env(job: Job) -> None:
    contents, layout = job.facts.env, backends.get(job.run.backend.name).layout_for(job.run)
    if contents:
        write_reward(job.run, contents.reward, job.directory)
    if contents and layout:
        link_data(contents.data, layout, job.directory)
    for name, source in job.command.files.items():
        _write(job.directory / name, source if isinstance(source, str) else source.read_bytes())


def write_reward(run: Run, code: RewardCode, run_dir: Path) -> None:
    from rlrun.runtime.reward import SPEC_FILE, Spec

    folder = run_dir / ENV_FOLDER
    spec = Spec(
        file=str(copy_reward(code, folder / CODE_FOLDER).relative_to(folder)),
        function=code.function,
        timeout=run.env.reward_timeout,
        workers=run.env.reward_workers,
        failed_reward=run.env.failed_reward,
        max_response_tokens=run.rollout.max_response_tokens or 0,
        overlong_buffer_tokens=run.overlong_buffer_tokens,
        overlong_penalty=run.algorithm.overlong_penalty,
        secrets=run.run.secrets,
        package=code.imports.package,
    )
    _write(folder / _RUNNER_PACKAGE / "__init__.py", _RUNNER_INIT)
    for module in _RUNNER_MODULES:
        _write(folder / _RUNNER_PACKAGE / f"{module}.py", Path(runtime.__file__).with_name(f"{module}.py").read_bytes())
    _write(folder / SPEC_FILE, json.dumps(asdict(spec), indent=1) + "\n")


def copy_reward(code: RewardCode, folder: Path) -> Path:
    """Returns the copy of the file that has the function."""
    for name, path, digest in code.files:
        copy = folder / name
        if os.path.isfile(copy) and file_digest(copy) == digest:
            continue
        if not (os.path.isfile(path) and file_digest(path) == digest):
            message = f"{path} changed after the run was planned. Launch it again."
            raise RlrunError(error("input-changed", message, "env.reward"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        shutil.copy(path, copy)
    return folder / code.files[0].name


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
