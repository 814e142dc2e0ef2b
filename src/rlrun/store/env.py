"""Freezing a run's env: its data, its reward with the code that runs it, and its backend's adapters."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from pathlib import Path

from rlrun import backends, runtime
from rlrun.envs.contents import Contents
from rlrun.envs.layout import ENV_FOLDER
from rlrun.envs.reward_code import RewardCode, file_digest
from rlrun.findings import RlrunError, error
from rlrun.probe.hub import Cache
from rlrun.probe.tokenizer import opens_thought
from rlrun.runtime.files import copy_file, write_atomically
from rlrun.store.base_model import pinned
from rlrun.store.data import link_data
from rlrun.store.job import Job
from rlrun.store.layout import CODE_FOLDER

_RUNNER_PACKAGE = "rlrun_reward"
_RUNNER_MODULES = ("reward", "reward_pool", "reward_worker", "reward_failures", "files", "secrets", "secret_detection")
_RUNNER_INIT = "from .reward import Failure, Result, score, score_async, settle\n"


def write_env(job: Job) -> None:
    contents, layout = job.facts.env, backends.get(job.run.backend.name).layout_for(job.run)
    if contents:
        write_reward(job, contents)
    if contents and layout:
        link_data(contents.data, layout, job.directory)
    for name, source in job.command.files.items():
        _write(job.directory / name, source if isinstance(source, str) else source.read_bytes())


def write_reward(job: Job, contents: Contents) -> None:
    from rlrun.runtime.reward import SPEC_FILE, Spec

    run, folder, code = job.run, job.directory / ENV_FOLDER, contents.reward
    spec = Spec(
        file=str(copy_reward(code, folder / CODE_FOLDER).relative_to(folder)),
        function=code.function,
        timeout=run.env.reward_timeout,
        workers=run.env.reward_workers,
        failed_reward=run.env.failed_reward,
        max_failure_rate=run.env.max_failure_rate,
        max_response_tokens=run.rollout.max_response_tokens or 0,
        overlong_buffer_tokens=run.overlong_buffer_tokens,
        overlong_penalty=run.algorithm.overlong_penalty,
        secrets=run.run.secrets,
        package=code.imports.package,
        largest_batch=max(run.algorithm.samples_per_step, contents.data.eval_rows * run.rollout.eval_samples),
        response_prefix="<think>" if run.env.reward == "math" and code.version > 1 and _starts_in_thought(job) else "",
    )
    _write(folder / _RUNNER_PACKAGE / "__init__.py", _RUNNER_INIT)
    for module in _RUNNER_MODULES:
        _write(folder / _RUNNER_PACKAGE / f"{module}.py", Path(runtime.__file__).with_name(f"{module}.py").read_bytes())
    _write(folder / SPEC_FILE, json.dumps(asdict(spec), indent=1) + "\n")


def _starts_in_thought(job: Job) -> bool:
    """Whether the chat template opens a thought, so that a response which never closes one was cut off in it."""
    run = pinned(job.run, job.pins)
    template_kwargs = backends.get(run.backend.name).template_kwargs(run)
    return opens_thought(run.model.tokenizer or run.model.path, Cache.of(run.backend.variables), template_kwargs)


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
        copy_file(path, copy)
    return folder / code.files[0].name


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
