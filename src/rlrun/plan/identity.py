"""A run's id: a hash of what decides its result, and of nothing else."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from rlrun import envs
from rlrun.backends.base import Backend, Facts
from rlrun.config import keys
from rlrun.config.schema import Run

ID_LENGTH = 12

_DECIDING_SECTIONS = ("model.", "algorithm.", "rollout.", "optim.", "env.")
_LABELS = {"algorithm.name", "env.name", "model.architecture.parameters"}
_MEMORY_ONLY = {"model.recompute", "optim.micro_batch_tokens", "rollout.engine_memory_fraction"}
PATIENCE = {"env.reward_workers", "env.reward_timeout", "env.max_failure_rate"}
"""So that a run whose reward proved slow or unreliable can go on with more."""
_NAMED_BY_CONTENT = {
    *("env.train_data", "env.eval_data", "env.include", "env.prompt_column", "env.answer_column"),
    *("env.prompt_template", "env.system_prompt", "env.held_out", "env.split_seed"),
}
DECIDING_KEYS = (
    *(
        key
        for key in keys.FIELDS
        if key.startswith(_DECIDING_SECTIONS) and key not in _LABELS | _MEMORY_ONLY | PATIENCE | _NAMED_BY_CONTENT
    ),
    *("backend.name", "backend.version", "backend.engine", "backend.entrypoint"),
    *("hardware.nodes", "hardware.gpus_per_node", "run.seed", "run.init_from"),
)


def run_id(run: Run, backend: Backend, facts: Facts, before_site: Mapping[str, Any], *, as_spelt: bool = False) -> str:
    """`as_spelt` gives the id under which format 1 first stored a run that restates a backend's default."""
    values = deciding_values(run, backend, facts, before_site) | (restated_defaults(run, backend) if as_spelt else {})
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:ID_LENGTH]


def deciding_values(run: Run, backend: Backend, facts: Facts, before_site: Mapping[str, Any]) -> dict[str, Any]:
    """Neutral values are left out, so that a new key changes no existing id."""
    idle, restated = _idle_keys(run), restated_defaults(run, backend)
    values = {
        key: before_site[key] if key in before_site else run.value(key)
        for key in DECIDING_KEYS
        if not key.startswith(idle) and key not in restated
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


def restated_defaults(run: Run, backend: Backend) -> dict[str, Any]:
    """The keys that are set to what their null would mean."""
    restated: dict[str, Any] = {}
    if run.rollout.engine and run.rollout.engine == backend.usual_engine:
        restated["rollout.engine"] = run.rollout.engine
    if run.backend.engine:
        unset = run.model_copy(update={"backend": run.backend.model_copy(update={"engine": None})})
        restated |= {"backend.engine": run.backend.engine} if unset.training_engine == run.backend.engine else {}
    return restated


def why_length_decides(run: Run, backend: Backend) -> str | None:
    """Why a longer run is another run, as a clause. None where it continues a shorter one."""
    if run.optim.schedule != "constant":
        return f"under optim.schedule={run.optim.schedule} every step's learning rate depends on the length"
    return backend.why_not_extend(run)


def _idle_keys(run: Run) -> tuple[str, ...]:
    """Keys, or sections, that another setting has switched off."""
    is_idle = {
        "algorithm.kl_estimator": run.algorithm.kl_beta == 0,
        "algorithm.loss_divisor": run.algorithm.loss_aggregation != "constant",
        "algorithm.overlong_penalty": run.algorithm.overlong_fraction == 0,
        "model.lora.alpha": run.model.lora.rank == 0,
        "model.architecture.": run.model.architecture is None,
    }
    if run.evaluates_only:  # A framework's evaluation may include the overlong penalty.
        is_idle |= {
            key: True for key in DECIDING_KEYS if key.startswith(("optim.", "algorithm.")) and "overlong" not in key
        }
    return tuple(key for key, idle in is_idle.items() if idle)
