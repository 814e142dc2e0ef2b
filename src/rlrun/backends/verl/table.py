"""How each dialect treats each setting."""

from __future__ import annotations

from rlrun.backends.support import Support, differs, exact, trained, unsupported
from rlrun.backends.verl import layout

_PLAIN = (
    *("algorithm.prompts_per_step", "algorithm.passes", "rollout.temperature", "rollout.top_p"),
    *("rollout.max_prompt_tokens", "rollout.eval_temperature", "rollout.eval_top_p", "rollout.eval_samples"),
    *("rollout.engine", "rollout.engine_gpus", "rollout.engine_memory_fraction"),
    *("optim.lr", "optim.warmup_steps", "optim.grad_clip", "optim.adam_beta1", "optim.adam_beta2"),
    *("optim.micro_batch_size", "optim.micro_batch_tokens"),
    *("model.lora.rank", "model.lora.alpha", "model.recompute", "env.shuffle", "run.steps", "run.epochs"),
)
_MATHS = (
    *("algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper", "algorithm.dual_clip", "algorithm.entropy_bonus"),
    *("algorithm.kl_beta", "algorithm.kl_estimator", "algorithm.kl_reward_beta", "algorithm.baseline"),
    *("algorithm.normalize_by_std", "algorithm.overlong_fraction", "algorithm.overlong_penalty"),
)

_BOTH: dict[str, Support] = {
    **dict.fromkeys(_PLAIN, exact("parsed")),
    "algorithm.group_size": differs("parsed", "A group of one has no baseline"),
    "rollout.max_response_tokens": exact("parsed", "With one turn"),
    "rollout.max_total_tokens": differs("parsed", "Split into two fixed limits"),
    "rollout.max_turns": differs("parsed", "Turns share one limit"),
    "optim.offload": exact("parsed", "Between updates"),
    "model.parallel.context": exact("parsed", "Ulysses on FSDP"),
    "model.from_scratch": unsupported(),
    "run.keep_every": exact("read", "Pruned by rlrun"),
    "run.exit_every": differs("read", "Never exits early"),
}
_CURRENT = {
    **dict.fromkeys(_MATHS, exact("computed")),
    **dict.fromkeys(layout.MEGATRON_SPLITS, exact("parsed", "Megatron engine")),
    "algorithm.policy_loss": exact("computed"),
    "algorithm.minibatches": exact("parsed", "Of whole groups, by rlrun's adapter"),
    "algorithm.loss_aggregation": exact("computed"),
    "algorithm.loss_divisor": exact("computed"),
    "algorithm.tis_cap": exact("computed", "At a top-p of 1"),
    "algorithm.dynamic_sampling": differs("parsed", "No limit on redraws"),
    "rollout.separate_gpus": differs("parsed", "Asynchronous; mini-batches as they arrive"),
    "rollout.asynchronous": exact("parsed", "With partial rollouts"),
    "rollout.partial": exact("parsed", "Asynchronous only"),
    "optim.schedule": exact("parsed", "Linear on Megatron only"),
    "optim.weight_decay": differs("parsed", "Megatron spares biases and norms"),
    "optim.adam_eps": exact("parsed"),
    "model.tokenizer": exact("parsed"),
    "backend.engine": exact("parsed"),
    "run.seed": differs("parsed", "Offset for each engine; not SGLang"),
}
_LEGACY = {
    **dict.fromkeys(_MATHS, exact("parsed")),
    **dict.fromkeys(layout.MEGATRON_SPLITS, unsupported("FSDP only")),
    "algorithm.policy_loss": unsupported(),
    "algorithm.minibatches": differs("read", "A group can span two"),
    "algorithm.loss_aggregation": differs("read", "Within each micro-batch"),
    "algorithm.loss_divisor": differs("read", "1, or the response limit"),
    "algorithm.tis_cap": unsupported(),
    "algorithm.dynamic_sampling": unsupported("Not in main_ppo"),
    "rollout.separate_gpus": unsupported(),
    "rollout.asynchronous": unsupported(),
    "rollout.partial": unsupported(),
    "optim.schedule": exact("parsed", only=("constant", "cosine")),
    "optim.weight_decay": exact("parsed"),
    "optim.adam_eps": unsupported(),
    "model.tokenizer": unsupported(),
    "backend.engine": exact("parsed", only=(None, "fsdp")),
    "run.seed": differs("parsed", "Data order only"),
}

SUPPORT: dict[str | None, dict[str, Support]] = {
    layout.CURRENT: trained(_BOTH | _CURRENT),
    layout.LEGACY: _BOTH | _LEGACY,
}
