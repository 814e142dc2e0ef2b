"""A run's id: a hash of what decides its result, and of nothing else."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlrun import envs
from rlrun.backends.base import Backend, Facts
from rlrun.config import keys
from rlrun.config.compose import Composed
from rlrun.config.schema import Run
from rlrun.config.types import Mark
from rlrun.envs.layout import ENV_FOLDER
from rlrun.envs.reward_code import file_digest
from rlrun.findings import Finding, RlrunError, warning
from rlrun.runtime.state import read_state, read_submission
from rlrun.store.folder import RunFolder
from rlrun.store.layout import CODE_FOLDER

ID_LENGTH = 12

DECIDING_KEYS = keys.unmarked(Mark.NO_ID)


def run_id(
    run: Run, backend: Backend, facts: Facts, before_site: Mapping[str, Any], *, with_defaults: bool = False
) -> str:
    """Hash the values that decide the result.

    `with_defaults` gives the id under which format 1 first stored a run that sets a key to the backend's default.
    """
    values = deciding_values(run, backend, facts, before_site)
    if with_defaults:
        values |= _explicit_defaults(run, backend)
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:ID_LENGTH]


def deciding_values(run: Run, backend: Backend, facts: Facts, before_site: Mapping[str, Any]) -> dict[str, Any]:
    """Return what decides the result, by key. Neutral values are left out, so a new key changes no existing id."""
    unused, explicit = _unused_keys(run), _explicit_defaults(run, backend)
    values = {
        key: before_site[key] if key in before_site else run.value(key)
        for key in DECIDING_KEYS
        if not key.startswith(unused) and key not in explicit
    }
    deciding = {key: value for key, value in values.items() if value != keys.DEFAULTS.get(key)}
    if run.optim.micro_batch_tokens and backend.averages_by_micro_batch(run):
        deciding["optim.micro_batch_tokens"] = run.optim.micro_batch_tokens
    for name, value in backend.deciding_native(run).items():
        deciding[f"native.{name}"] = before_site.get(f"native.{run.backend.name}.{name}", value)
    for name, value in run.env.variables.items():
        deciding[f"env.variables.{name}"] = before_site.get(f"env.variables.{name}", value)
    for key in ("model.path", "model.tokenizer", "env.reward"):
        if facts.digests.get(key) and run.value(key) not in envs.REWARDS:
            deciding.pop(key, None)  # Known by its contents, it may be moved.
    deciding |= {f"digest.{key}": digest for key, digest in facts.digests.items()}
    if run.evaluates_only:  # In a trained run's folder, a framework would evaluate that run's checkpoint.
        deciding["run.steps"] = 0
    elif why_length_decides(run, backend):
        deciding |= {"run.steps": facts.steps} if facts.steps else {"run.epochs": run.run.epochs}
    return deciding


def _explicit_defaults(run: Run, backend: Backend) -> dict[str, Any]:
    """Return the keys that are set to what their null would mean."""
    explicit: dict[str, Any] = {}
    if run.rollout.engine and run.rollout.engine == backend.usual_engine:
        explicit["rollout.engine"] = run.rollout.engine
    if run.backend.engine and run.backend.engine == run.with_values({"backend.engine": None}).training_engine:
        explicit["backend.engine"] = run.backend.engine
    return explicit


def why_length_decides(run: Run, backend: Backend) -> str | None:
    """Say, as a clause, why a longer run is another run. Return None where it continues a shorter one."""
    if run.optim.schedule != "constant":
        return f"under optim.schedule={run.optim.schedule} every step's learning rate depends on the length"
    return backend.why_not_extend(run)


def identify(composed: Composed, backend: Backend, facts: Facts, *, fresh: bool) -> tuple[str, Facts]:
    """Return the id, and the facts with the version of a built-in reward that the run began with."""
    run, before_site = composed.run, composed.before_site
    identity = run_id(run, backend, facts, before_site)
    versions = [facts, *_earlier_rewards(facts)]
    forms = [False, True] if _explicit_defaults(run, backend) else [False]
    if fresh or len(versions) == len(forms) == 1 or os.path.exists(Path(run.run.root, identity)):
        return identity, facts
    for candidate in versions:
        for with_defaults in forms:
            folder = Path(run.run.root, run_id(run, backend, candidate, before_site, with_defaults=with_defaults))
            if not _has_begun(folder):
                continue
            begun = facts if candidate is facts else _with_frozen_reward(candidate, folder)
            if begun:
                return folder.name, begun
    return identity, facts


def began_without_install(composed: Composed, backend: Backend, facts: Facts) -> bool:
    """Tell whether this run has begun under an id that leaves its install out, which it then keeps."""
    folder = Path(composed.run.run.root, identify(composed, backend, facts, fresh=False)[0])
    try:
        return _has_begun(folder) and not RunFolder(folder).read().id_covers_install
    except RlrunError:
        return False


def _has_begun(folder: Path) -> bool:
    return os.path.isdir(folder) and bool(read_state(folder).attempt or read_submission(folder))


def grader(run: Run, facts: Facts) -> str:
    """Identify what scores the run's samples. Two runs' rewards compare only if this is equal."""
    digests = facts.digests
    reward = digests.get("env.reward") or run.env.reward
    agents = digests.get("env.interaction") or digests.get("env.tools")
    return f"{agents} {reward}" if agents else reward or run.env.name


def check_earlier_reward(reward: str | None, newest: Facts, begun: Facts) -> Iterator[Finding]:
    if begun is not newest:
        message = (
            f"This run keeps the earlier version of the reward {reward} that it began with, whose scores do not "
            "compare with today's. --fresh retrains it with today's, under another id."
        )
        yield warning("earlier-grader", message, "env.reward")


def _unused_keys(run: Run) -> tuple[str, ...]:
    """Return the keys, or sections, that another setting has switched off."""
    is_unused = {
        "algorithm.kl_estimator": run.algorithm.kl_beta == 0,
        "algorithm.loss_divisor": run.algorithm.loss_aggregation != "constant",
        "algorithm.overlong_penalty": run.algorithm.overlong_fraction == 0,
        "model.lora.alpha": run.model.lora.rank == 0,
        "model.architecture.": run.model.architecture is None,
    }
    if run.evaluates_only:  # A framework's evaluation may include the overlong penalty.
        is_unused |= {
            key: True for key in DECIDING_KEYS if key.startswith(("optim.", "algorithm.")) and "overlong" not in key
        }
    return tuple(key for key, unused in is_unused.items() if unused)


def _earlier_rewards(facts: Facts) -> Iterator[Facts]:
    env = facts.env
    if env is None or not env.rewards:
        return
    first, *rest = env.rewards
    for version in reversed(range(1, first.version)):
        earlier = replace(env, rewards=(replace(first, version=version), *rest))
        others = {key: digest for key, digest in facts.digests.items() if key != "env.reward"}
        yield replace(facts, env=earlier, digests=others | earlier.digests)


def _with_frozen_reward(facts: Facts, run_dir: Path) -> Facts | None:
    assert facts.env is not None
    first, *rest = facts.env.rewards
    (file,) = first.files
    copy = run_dir / ENV_FOLDER / CODE_FOLDER / file.name
    if not os.path.isfile(copy):
        return None
    reward = replace(first, files=(file._replace(path=copy, digest=file_digest(copy)),))
    return replace(facts, env=replace(facts.env, rewards=(reward, *rest)))
