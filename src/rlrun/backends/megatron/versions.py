"""The release of Megatron-LM whose flags rlrun writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rlrun.backends.mcore.versions import FlagsVersion
from rlrun.backends.native.syntax import Flags
from rlrun.backends.native.version import Implied, choose
from rlrun.config.schema import Run

ENV_CONFIG = "langrl-env-config"
_MOVES = {
    "env-config": ENV_CONFIG,
    "rl-offload-inference-model-weights-when-idle": "rl-offload-inference-model-weights",
    "no-rl-offload-inference-model-weights-when-idle": "no-rl-offload-inference-model-weights",
    "hybrid-context-parallel": "dynamic-context-parallel",
    "create-all-gather-group": "create-separate-param-all-gather-groups",
}
"""Flags of older versions and of Megatron's example scripts, with their names today."""
_REMOVED = "initialize-socket-comms|tokenizer-hf-include-special-tokens|no-weight-decay-cond-type"
_WITHOUT_KEY: Mapping[str, Implied] = {
    "inference-dynamic-batching-max-requests": None,
    "use-gated-attention": None,  # Of a family that is refused by name.
}
_ONLY_FOR_SPEED_OR_LOGS = (
    *("te-rng-tracker", "attention-backend", "cuda-graph-impl", "rl-persist-cuda-graphs"),
    *("no-mmap-bin-files", "no-create-attention-mask-in-dataloader"),
    *(f"inference-dynamic-batching-{name}" for name in ("buffer-size-gb", "num-cuda-graphs", "unified-memory-level")),
    *("log-progress", "log-params-norm", "log-num-zeros-in-grad", "log-throughput", "log-timers-to-tensorboard"),
    *("timing-log-level", "timing-log-option", "disable-straggler-on-startup", "straggler-minmax-count"),
)

V0_21_0 = FlagsVersion(
    framework="Megatron",
    name="0.21.0",
    entrypoint="train_rl.py",
    syntax=Flags(),
    keys_folder=Path(__file__).with_name("keys"),
    # An older checkout has the old names.
    moved_keys=[*_MOVES.items(), *((new, old) for old, new in _MOVES.items())],
    removed_keys={_REMOVED: "it has nothing in its place"},
    without_key=_WITHOUT_KEY,
    preset_flags=dict.fromkeys(_ONLY_FOR_SPEED_OR_LOGS),
    evidence="trained",
    # `rl/entropy_term` is left out: it is -p log p of the sampled token, and no entropy.
    metrics={
        "reward": "mean_reward",
        "eval_reward": ".*_eval_mean_(reward|pass_at_1)",
        "response_tokens": "response_tokens",
        "logprob_gap": "logprob_gap",
        "loss": "lm loss",
        "kl": "rl/kl_term",
        "clip_fraction": "rl/truncated_from_(above|below)",
        "grad_norm": "grad-norm",
        "lr": "learning-rate",
    },
)
VERSIONS = (V0_21_0,)
_RECORDED: dict[str | None, FlagsVersion] = {version.name: version for version in VERSIONS}
_UNRECORDED = replace(V0_21_0, nearest_recorded=V0_21_0.name)


def version_of(run: Run) -> FlagsVersion:
    """Return the run's version. Megatron is used from any commit, so a plan only warns of one that is not recorded."""
    if run.installed:
        return choose(VERSIONS, run.backend.version, run.installed)
    return _RECORDED.get(run.backend.version, _UNRECORDED)


def key_of(name: str) -> str:
    return f"native.megatron.{name}"
