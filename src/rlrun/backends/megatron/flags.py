"""A Run as Megatron's flags. Megatron counts samples and optimiser updates; a Run, prompts and rollouts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from rlrun.backends.base import Argument
from rlrun.config.schema import NativeValue, Run
from rlrun.probe.needs import placeholder

UPDATE_KEYS = ("algorithm.minibatches", "algorithm.passes")
ENV_CONFIG = "langrl-env-config"

RENAMES = {
    "grpo-group-size": "algorithm.group_size",
    "grpo-prompts-per-step": "algorithm.prompts_per_step",
    "grpo-iterations": "algorithm.passes",
    "grpo-clamp-eps-lower": "algorithm.clamp_eps_lower",
    "grpo-clamp-eps-upper": "algorithm.clamp_eps_upper",
    "grpo-kl-beta": "algorithm.kl_beta",
    "rl-default-temperature": "rollout.temperature",
    "lr": "optim.lr",
    "lr-decay-style": "optim.schedule",
    "weight-decay": "optim.weight_decay",
    "adam-beta1": "optim.adam_beta1",
    "adam-beta2": "optim.adam_beta2",
    "adam-eps": "optim.adam_eps",
    "optimizer-cpu-offload": "optim.offload",
    "tensor-model-parallel-size": "model.parallel.tensor",
    "pipeline-model-parallel-size": "model.parallel.pipeline",
    "context-parallel-size": "model.parallel.context",
    "expert-model-parallel-size": "model.parallel.expert",
    "seed": "run.seed",
}

SHAPE_RENAMES = {
    "hidden-size": "hidden_size",
    "ffn-hidden-size": "ffn_hidden_size",
    "num-attention-heads": "attention_heads",
    "num-query-groups": "kv_heads",
    "kv-channels": "head_dim",
    "hybrid-layer-pattern": "layer_pattern",
    "mamba-state-dim": "mamba_state_dim",
}

FAMILIES: Mapping[str, Mapping[str, NativeValue]] = {
    "nemotron_h": {
        "spec": ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"],
        "position-embedding-type": "none",
        "normalization": "RMSNorm",
        "squared-relu": True,
        "disable-bias-linear": True,
    }
}
"""What a family implies beyond its sizes."""

RIVALS = {
    "train-samples": "run.steps",
    "lr-warmup-samples": "optim.warmup_steps",
    "lr-warmup-fraction": "optim.warmup_steps",
    "finetune": "model.megatron_checkpoint",
    "model-temperature": "rollout.temperature",
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
}
"""Flags that are never emitted: another spelling of a Run key's setting, or one that would undo it."""


class Flag(NamedTuple):
    name: str
    value: NativeValue | None
    """None and false leave the flag out, yet it still belongs to its keys."""
    keys: tuple[str, ...]

    def argument(self) -> Argument | None:
        flag, value = f"--{self.name}", self.value
        if value is None or value is False:
            return None
        words = [] if value is True else [str(item) for item in (value if isinstance(value, list) else [value])]
        if len(words) == 1 and words[0].startswith("-"):  # argparse would take it for another flag.
            return Argument((f"{flag}={words[0]}",), self.keys)
        return Argument((flag, *words), self.keys)


def sequence_length(run: Run) -> int | None:
    rollout = run.rollout
    if rollout.max_total_tokens is None and rollout.max_prompt_tokens and rollout.max_response_tokens:
        return rollout.max_prompt_tokens + rollout.max_response_tokens
    return rollout.max_total_tokens


def micro_batch_size(run: Run) -> int:
    return run.optim.micro_batch_size or 1


def run_flags(run: Run, steps: int, run_dir: Path) -> Iterator[Flag]:
    """Every flag that the Run's own keys decide."""
    yield Flag("perform-rl-step", True, ("backend.name",))
    yield from (Flag(name, run.value(key), (key,)) for name, key in RENAMES.items())
    yield from _batch_and_loss(run)
    yield from _intervals(run, steps)
    yield from _memory(run)
    yield from _shape(run)
    yield from _paths(run, run_dir)


def native_flags(run: Run) -> Iterator[Flag]:
    return (Flag(name, value, (f"native.megatron.{name}",)) for name, value in run.own_native.items())


def _batch_and_loss(run: Run) -> Iterator[Flag]:
    batch_keys = ("algorithm.minibatches", "algorithm.prompts_per_step", "algorithm.group_size")
    yield Flag("global-batch-size", run.algorithm.samples_per_update, batch_keys)
    yield Flag("micro-batch-size", micro_batch_size(run), ("optim.micro_batch_size",))
    per_token = run.algorithm.loss_aggregation == "token_mean"
    yield Flag("calculate-per-token-loss", per_token, ("algorithm.loss_aggregation",))
    # Megatron spells "off" as 0 for both of these.
    yield Flag("clip-grad", run.optim.grad_clip or 0.0, ("optim.grad_clip",))
    yield Flag("rl-default-top-p", 0.0 if run.rollout.top_p == 1 else run.rollout.top_p, ("rollout.top_p",))
    # A rollout that is longer than the training length, or cut off below it, fails after it was generated.
    for name in ("seq-length", "inference-max-seq-length", "max-position-embeddings"):
        yield Flag(name, sequence_length(run), ("rollout.max_total_tokens",))


def _intervals(run: Run, steps: int) -> Iterator[Flag]:
    settings = run.run

    def in_updates(name: str, rollouts: int | None, key: str) -> Flag:
        updates = None if rollouts is None else rollouts * run.algorithm.updates_per_step
        return Flag(name, updates, (key, *UPDATE_KEYS))

    save_every = settings.save_every or steps
    yield in_updates("train-iters", steps, "run.steps")
    yield in_updates("lr-warmup-iters", run.optim.warmup_steps, "optim.warmup_steps")
    yield in_updates("save-interval", save_every, "run.save_every")
    yield in_updates("exit-interval", settings.exit_every, "run.exit_every")
    yield in_updates("eval-interval", settings.eval_every or steps, "run.eval_every")
    yield Flag("eval-iters", None if settings.eval_every else 0, ("run.eval_every",))
    # Megatron deletes the previous checkpoint unless its step is a multiple of this interval.
    never = (steps // save_every + 1) * save_every
    retained = math.lcm(settings.keep_every, save_every) if settings.keep_every else never
    yield in_updates("save-retain-interval", retained if settings.keep_checkpoints else None, "run.keep_every")
    # Raising run.steps continues a run, but Megatron refuses a checkpoint made for another length.
    yield Flag("override-opt-param-scheduler", run.optim.schedule == "constant", ("optim.schedule",))


def _memory(run: Run) -> Iterator[Flag]:
    if run.optim.offload:
        yield Flag("use-precision-aware-optimizer", True, ("optim.offload",))
    if run.model.recompute:
        yield Flag("recompute-granularity", "full", ("model.recompute",))
        yield Flag("recompute-method", "uniform", ("model.recompute",))
        yield Flag("recompute-num-layers", 1, ("model.recompute",))


def _shape(run: Run) -> Iterator[Flag]:
    shape = run.model.architecture
    if shape is None:
        return

    def from_field(name: str, value: NativeValue | None, field: str) -> Flag:
        return Flag(name, value, (f"model.architecture.{field}",))

    # Megatron counts a hybrid's layers itself.
    yield from_field("num-layers", None if shape.layer_pattern else shape.layers, "layers")
    yield from (from_field(name, getattr(shape, field), field) for name, field in SHAPE_RENAMES.items())
    yield from_field("group-query-attention", True, "kv_heads")
    yield from_field("untie-embeddings-and-output-weights", not shape.tied_embeddings, "tied_embeddings")
    yield from (from_field(name, value, "family") for name, value in FAMILIES.get(shape.family, {}).items())


def _paths(run: Run, run_dir: Path) -> Iterator[Flag]:
    for name, key in (("pretrained-checkpoint", "model.megatron_checkpoint"), ("tokenizer-model", "model.tokenizer")):
        yield Flag(name, run.value(key) or placeholder(key), (key,))
    # With an empty --load, Megatron starts from the pretrained checkpoint; --finetune would restart each time.
    folders = {
        "save": "checkpoints",
        "load": "checkpoints",
        "tensorboard-dir": "tensorboard",
        "data-cache-path": "data_cache",
    }
    yield from (Flag(name, str(run_dir / folder), ("run.root",)) for name, folder in folders.items())
