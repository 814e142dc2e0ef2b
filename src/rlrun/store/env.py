"""Freezing a run's env: its data, its reward and its runner, the sample log's writer, and its backend's adapters."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlrun import backends, runtime
from rlrun.config.schema.env import GYM_REWARD
from rlrun.envs.agent_code import AgentCode
from rlrun.envs.contents import Contents
from rlrun.envs.layout import ENV_FOLDER
from rlrun.envs.reward_code import CodeFile, RewardCode, file_digest
from rlrun.findings import RlrunError, error
from rlrun.probe.hub import Cache
from rlrun.probe.tokenizer import opens_thought
from rlrun.runtime import sample_log
from rlrun.runtime.files import copy_file, permissions_for_copy, write_atomically
from rlrun.store.base_model import pinned
from rlrun.store.data import link_data
from rlrun.store.job import Job
from rlrun.store.layout import agent_folder, code_folder

if TYPE_CHECKING:
    from rlrun.runtime.episode_pool import Agent

_RUNNER_PACKAGE = "rlrun_reward"
_RUNNER_MODULES = ("reward", "reward_pool", "reward_worker", "reward_failures", "files", "secrets")
_RUNNER_INIT = "from .reward import Failure, Result, score, score_async, settle, tag_of\n"
_PLAYER_MODULES = ("player", "episode", "episode_pool", "episode_worker", "chat", "tool_calls", "tool_schema")
_PLAYER_INIT = "from .episode import Turn\nfrom .player import own_player\n"
_LOG_PACKAGE = "rlrun_samples"
_LOG_MODULES = ("sample_log", "sample_metrics", "metrics", "state", "files", "secrets")
_LOG_INIT = "from .sample_log import Sample, graded, harmless, played, record\n"


def write_env(job: Job) -> None:
    contents, layout = job.facts.env, backends.get(job.run.backend.name).layout_for(job.run)
    if contents:
        write_reward(job, contents)
    if contents and layout:
        link_data(job, contents.data, layout)
    if job.command.logs_samples:
        _write_sample_log(job)
    for name, source in job.command.files.items():
        _write(job.directory / name, source if isinstance(source, str) else source.read_bytes())


def write_reward(job: Job, contents: Contents) -> None:
    from rlrun.runtime.reward import SPEC_FILE, Spec

    run, folder = job.run, job.directory / ENV_FOLDER
    rewards = [
        {
            "file": str(copy_code(code.files, folder / code_folder(number)).relative_to(folder)),
            "function": code.function,
            "package": code.imports.package,
            "response_prefix": response_prefix(job, code),
        }
        for number, code in enumerate(contents.rewards)
    ]
    first, *others = rewards or [{"file": "", "function": ""}]
    spec = Spec(
        **dict[str, Any](first),
        others=others,
        timeout=run.env.reward_timeout,
        workers=run.env.reward_workers,
        failed_reward=run.env.failed_reward,
        max_failure_rate=run.env.max_failure_rate,
        max_response_tokens=run.rollout.max_response_tokens or 0,
        overlong_buffer_tokens=run.overlong_buffer_tokens,
        overlong_penalty=run.algorithm.overlong_penalty,
        secrets=run.run.secrets,
        largest_batch=max(run.algorithm.samples_per_step, contents.data.eval_samples),
    )
    _write_package(folder / _RUNNER_PACKAGE, _RUNNER_INIT, _RUNNER_MODULES)
    _write(folder / SPEC_FILE, json.dumps(asdict(spec), indent=1) + "\n")
    if contents.agents:
        _write_agents(job, contents)


def _write_agents(job: Job, contents: Contents) -> None:
    from rlrun.runtime.episode import Limits
    from rlrun.runtime.player import SPEC_FILE, Spec

    run, rollout, folder = job.run, job.run.rollout, job.directory / ENV_FOLDER
    context = run.model.architecture.context_tokens if run.model.architecture else None
    total = min(filter(None, [rollout.episode_tokens, context]))
    spec = Spec(
        agents=[asdict(copy_agent(code, folder, number)) for number, code in enumerate(contents.agents)],
        limits=asdict(Limits(rollout.max_turns, rollout.max_response_tokens or total, total, tuple(rollout.stop))),
        timeout=run.env.episode_timeout,
        at_once=run.env.max_episodes,
        template_kwargs=backends.get(run.backend.name).template_kwargs(run),
        secrets=run.run.secrets,
    )
    _write_package(folder / _RUNNER_PACKAGE, _RUNNER_INIT + _PLAYER_INIT, _PLAYER_MODULES)
    _write(folder / SPEC_FILE, json.dumps(asdict(spec), indent=1) + "\n")


def copy_agent(code: AgentCode, env_folder: Path, number: int) -> Agent:
    from rlrun.runtime.episode_pool import Agent

    file = str(copy_code(code.files, env_folder / agent_folder(number)).relative_to(env_folder))
    if code.is_interaction:
        return Agent(file, code.imports.package, interaction=code.entries[0].name, url=code.url)
    return Agent(file, code.imports.package, tools=[(one.file.name, one.name) for one in code.entries])


def response_prefix(job: Job, code: RewardCode) -> str:
    """Return what the reward sees before each response."""
    looks_for_thoughts = (code.name == "math" and code.version > 1) or code.name == GYM_REWARD
    return "<think>" if looks_for_thoughts and _starts_in_thought(job) else ""


def copy_code(files: Sequence[CodeFile], folder: Path) -> Path:
    """Copy the files of a reward or an env, and return the copy of the first."""
    for name, path, digest in files:
        copy = folder / name
        if os.path.isfile(copy) and file_digest(copy) == digest:
            continue
        if not (os.path.isfile(path) and file_digest(path) == digest):
            message = f"{path} changed after the run was planned. Launch it again."
            raise RlrunError(error("input-changed", message, "env.reward"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        copy_file(path, copy)
    return folder / files[0].name


def _write_sample_log(job: Job) -> None:
    settings, contents, mode = job.run.run, job.facts.env, 0o666
    given = [Path(path) for path in (job.run.env.train_data, job.run.env.eval_data) if isinstance(path, str)]
    files = [file for one in contents.data.sets for file in one.scan.source.files] if contents else given
    for path in filter(os.path.isfile, files):
        mode &= permissions_for_copy(path, job.directory) | 0o622
    spec = sample_log.Spec(None if settings.save_samples == "all" else settings.save_samples, settings.secrets, mode)
    _write_package(job.directory / ENV_FOLDER / _LOG_PACKAGE, _LOG_INIT, _LOG_MODULES)
    _write(job.directory / sample_log.SPEC_FILE, json.dumps(asdict(spec), indent=1) + "\n")


def _write_package(folder: Path, init: str, modules: Iterable[str]) -> None:
    _write(folder / "__init__.py", init)
    for module in modules:
        _write(folder / f"{module}.py", Path(runtime.__file__).with_name(f"{module}.py").read_bytes())


def _starts_in_thought(job: Job) -> bool:
    """Return whether the chat template opens a thought, so that a response that never closes it was cut off."""
    run = pinned(job.run, job.pins)
    template_kwargs = backends.get(run.backend.name).template_kwargs(run)
    return opens_thought(run.model.tokenizer or run.model.path, Cache.of(run.backend.variables), template_kwargs)


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
