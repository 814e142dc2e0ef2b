"""A Run as Megatron's flags. Megatron counts samples and optimiser updates; a Run, prompts and rollouts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

from rlrun.backends import mcore
from rlrun.backends.mapping import UPDATE_KEYS, Setting, renamed, required
from rlrun.config.schema import Run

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


def sequence_length(run: Run) -> int | None:
    rollout = run.rollout
    if rollout.max_total_tokens is None and rollout.max_prompt_tokens and rollout.max_response_tokens:
        return rollout.max_prompt_tokens + rollout.max_response_tokens
    return rollout.max_total_tokens


def micro_batch_size(run: Run) -> int:
    return run.optim.micro_batch_size or 1


def run_flags(run: Run, steps: int, run_dir: Path) -> Iterator[Setting]:
    """Every flag that the Run's own keys decide."""
    yield Setting("perform-rl-step", True, ("backend.name",))
    yield from renamed(run, RENAMES)
    yield from _batch_and_loss(run)
    yield from _intervals(run, steps)
    yield from _memory(run)
    yield from mcore.shape_settings(run)
    yield from _paths(run, run_dir)


def _batch_and_loss(run: Run) -> Iterator[Setting]:
    batch_keys = ("algorithm.minibatches", "algorithm.prompts_per_step", "algorithm.group_size")
    yield Setting("global-batch-size", run.algorithm.samples_per_update, batch_keys)
    yield Setting("micro-batch-size", micro_batch_size(run), ("optim.micro_batch_size",))
    per_token = run.algorithm.loss_aggregation == "token_mean"
    yield Setting("calculate-per-token-loss", per_token, ("algorithm.loss_aggregation",))
    # Megatron spells "off" as 0 for both of these.
    yield Setting("clip-grad", run.optim.grad_clip or 0.0, ("optim.grad_clip",))
    yield Setting("rl-default-top-p", 0.0 if run.rollout.top_p == 1 else run.rollout.top_p, ("rollout.top_p",))
    # A rollout that is longer than the training length, or cut off below it, fails after it was generated.
    for name in ("seq-length", "inference-max-seq-length", "max-position-embeddings"):
        yield Setting(name, sequence_length(run), ("rollout.max_total_tokens",))


def _intervals(run: Run, steps: int) -> Iterator[Setting]:
    settings = run.run

    def in_updates(name: str, rollouts: int | None, key: str) -> Setting:
        updates = None if rollouts is None else rollouts * run.algorithm.updates_per_step
        return Setting(name, updates, (key, *UPDATE_KEYS))

    save_every = settings.save_every or steps
    yield in_updates("train-iters", steps, "run.steps")
    yield in_updates("lr-warmup-iters", run.optim.warmup_steps, "optim.warmup_steps")
    yield in_updates("save-interval", save_every, "run.save_every")
    yield in_updates("exit-interval", settings.exit_every, "run.exit_every")
    yield in_updates("eval-interval", settings.eval_every or steps, "run.eval_every")
    yield Setting("eval-iters", None if settings.eval_every else 0, ("run.eval_every",))
    # Megatron deletes the previous checkpoint unless its step is a multiple of this interval.
    never = (steps // save_every + 1) * save_every
    retained = math.lcm(settings.keep_every, save_every) if settings.keep_every else never
    yield in_updates("save-retain-interval", retained if settings.keep_checkpoints else None, "run.keep_every")
    # Raising run.steps continues a run, but Megatron refuses a checkpoint made for another length.
    yield Setting("override-opt-param-scheduler", run.optim.schedule == "constant", ("optim.schedule",))


def _memory(run: Run) -> Iterator[Setting]:
    if run.optim.offload:
        yield Setting("use-precision-aware-optimizer", True, ("optim.offload",))
    if run.model.recompute:
        yield Setting("recompute-granularity", "full", ("model.recompute",))
        yield Setting("recompute-method", "uniform", ("model.recompute",))
        yield Setting("recompute-num-layers", 1, ("model.recompute",))


def _paths(run: Run, run_dir: Path) -> Iterator[Setting]:
    for name, key in (("pretrained-checkpoint", "model.megatron_checkpoint"), ("tokenizer-model", "model.tokenizer")):
        yield Setting(name, required(run, key), (key,))
    # With an empty --load, Megatron starts from the pretrained checkpoint; --finetune would restart each time.
    folders = {
        "save": "checkpoints",
        "load": "checkpoints",
        "tensorboard-dir": "tensorboard",
        "data-cache-path": "data_cache",
    }
    yield from (Setting(name, str(run_dir / folder), ("run.root",)) for name, folder in folders.items())
