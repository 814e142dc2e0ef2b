"""Flags that do nothing on slime 0.3.1, and what does their job."""

from __future__ import annotations

import re
from collections.abc import Mapping

MOVED = {
    "agent-rollout-buffer-url": "rollout-buffer-url",
    "critic-config-path": "megatron-config-path",
    "custom-delta-pre-push-path": "custom-update-weight-post-write-path",
    "diversity-sampling-filter-path": "dynamic-sampling-filter-path",
    "enable-off-policy-correction": "use-tis",
    "off-policy-correction-clip-threshold": "tis-clip",
    "rollout-num-gpus-per-node": "num-gpus-per-node",
    "sampling-batch-size": "over-sampling-batch-size",
    "sglang-router-policy": "router-policy",
    "update-rollout-weights-interval": "update-weights-interval",
    "update-weight-delta-dir": "update-weight-disk-dir",
    "update-weight-delta-keep-files": "update-weight-disk-keep-files",
}
"""Flags of an earlier slime, by the history of its utils/arguments.py, and their names today."""

RETIRED = {
    "batch-size": "optim.micro_batch_size",
    "checkpoint-activations": "model.recompute",
    "model-parallel-size": "model.parallel.tensor",
    "warmup": "optim.warmup_steps",
}
"""Flags that slime's Megatron still parses, only to refuse them in `validate_args`, and the Run's key for each."""

LOOK_ALIKES = {
    "eps-clip-low": "algorithm.clamp_eps_lower",
    "lora-rank": "model.lora.rank",
    "lora-alpha": "model.lora.alpha",
    "ppo-epochs": "algorithm.passes",
    "sglang-tp-size": "rollout.engine_gpus",
    "sglang-tensor-parallel-size": "rollout.engine_gpus",
    "sglang-random-seed": "run.seed",
    "sglang-model-path": "model.path",
}
"""Flags that one would expect slime to have, and the Run's key for each."""

_MEGATRON_RL = {
    "grpo-clamp-eps-lower": "algorithm.clamp_eps_lower",
    "grpo-clamp-eps-upper": "algorithm.clamp_eps_upper",
    "grpo-entropy-term-weight": "algorithm.entropy_bonus",
    "grpo-filter-groups-with-same-reward": "algorithm.dynamic_sampling",
    "grpo-group-size": "algorithm.group_size",
    "grpo-kl-beta": "algorithm.kl_beta",
    "grpo-prompts-per-step": "algorithm.prompts_per_step",
    "rl-default-temperature": "rollout.temperature",
    "rl-default-top-p": "rollout.top_p",
    "rl-importance-sampling-truncation-coef": "algorithm.tis_cap",
    "rl-partial-rollouts": "rollout.partial",
}

SYNONYMS = {
    **_MEGATRON_RL,
    **{name: LOOK_ALIKES[name] for name in ("eps-clip-low", "sglang-tp-size", "sglang-tensor-parallel-size")},
    **{name: RETIRED[name] for name in ("checkpoint-activations", "model-parallel-size")},
}
"""Those whose value the Run's key takes as it is."""

NEVER_READ: Mapping[str, str | None] = {
    **_MEGATRON_RL,
    "rl-default-top-k": "rollout-top-k",
    "grpo-iterations": "algorithm.passes",
    "skip-train": "run.steps",
    **dict.fromkeys(("data-path", "train-data-path", "mock-data"), "env.train_data"),
    **dict.fromkeys(("valid-data-path", "test-data-path"), "env.eval_data"),
    "wandb-entity": "wandb-team",
    "wandb-exp-name": "wandb-group",
    "wandb-save-dir": "wandb-dir",
    **dict.fromkeys(("log-probs-max-tokens-per-gpu", "http-proxy", "eval-iters", "perform-rl-step")),
    **dict.fromkeys(("exit-interval", "exit-duration-in-mins", "exit-signal", "exit-signal-handler")),
    # Only the critic and the estimators that rlrun does not choose read these: loss.py.
    **dict.fromkeys(("gamma", "lambd", "value-clip", "num-critic-only-steps")),
}
"""Each with the Run's key or the flag that does its job, if any does. Most are for Megatron's own training loop."""

_OF_MEGATRONS_OWN_LOOP = re.compile(r"(no-)?(grpo|rl|langrl|inprocess|one-logger|inference-dynamic-batching)-")


def is_never_read(name: str) -> bool:
    return name in NEVER_READ or bool(_OF_MEGATRONS_OWN_LOOP.match(name))
