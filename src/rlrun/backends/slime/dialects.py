"""The versions of slime whose flags rlrun writes, and how each treats the vocabulary."""

from __future__ import annotations

from collections.abc import Mapping

from rlrun.backends.support import Support, differs, exact, trained, unsupported
from rlrun.config.schema import Run

RECORDED = "0.3.1"
UNVERIFIED = "unverified"
"""Any newer slime. Its flags are not recorded, and those that it shares are taken to mean the same."""

_EXACT = (
    *("algorithm.policy_loss", "algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper", "algorithm.dual_clip"),
    *("algorithm.group_size", "algorithm.prompts_per_step", "algorithm.minibatches", "algorithm.normalize_by_std"),
    *("algorithm.kl_beta", "algorithm.kl_estimator", "algorithm.entropy_bonus", "algorithm.tis_cap"),
    *("rollout.temperature", "rollout.max_response_tokens", "rollout.partial"),
    *("rollout.eval_temperature", "rollout.eval_top_p", "rollout.eval_samples"),
    *("rollout.engine_gpus", "rollout.engine_memory_fraction", "rollout.separate_gpus"),
    *("optim.lr", "optim.grad_clip", "optim.adam_beta1", "optim.adam_beta2", "optim.adam_eps"),
    *("optim.micro_batch_size", "optim.micro_batch_tokens", "optim.offload"),
    *("model.parallel.tensor", "model.parallel.pipeline", "model.parallel.context", "model.parallel.expert"),
    *("model.recompute", "env.shuffle", "run.seed", "run.steps", "run.epochs"),
)

_CELLS = {
    **dict.fromkeys(_EXACT, exact("read")),
    "algorithm.passes": unsupported("Always one"),
    "algorithm.kl_reward_beta": unsupported("GRPO ignores --kl-coef"),
    "algorithm.dynamic_sampling": differs("read", "No retry limit"),
    "algorithm.overlong_fraction": exact("read", "Needs `env.reward`"),
    "algorithm.overlong_penalty": exact("read", "Needs `env.reward`"),
    "algorithm.baseline": exact("read", only=("group_mean",)),
    "algorithm.loss_aggregation": exact("read", only=("token_mean", "sequence_mean")),
    "algorithm.loss_divisor": unsupported("Needs a custom reducer"),
    "rollout.top_p": differs("read", "Also renormalises training"),
    "rollout.max_prompt_tokens": differs("read", "Text prompts only"),
    "rollout.max_total_tokens": differs("read", "Custom generators only"),
    "rollout.max_turns": unsupported("Up to a custom generator"),
    "rollout.engine": exact("read", only=(None, "sglang")),
    "rollout.asynchronous": differs("read", "No bound on staleness"),
    "optim.schedule": differs("read", "Moves each update"),
    "optim.warmup_steps": differs("read", "Moves each update"),
    "optim.weight_decay": differs("read", "Not on biases or norms"),
    "model.lora.rank": unsupported(),
    "model.lora.alpha": unsupported(),
    "model.from_scratch": unsupported(),
    "model.tokenizer": unsupported("Comes with model.path"),
    "backend.engine": exact("read", only=(None, "megatron")),
    "run.exit_every": unsupported(),
}

SUPPORT: Mapping[str | None, Mapping[str, Support]] = {RECORDED: trained(_CELLS), UNVERIFIED: _CELLS}


def is_recorded(run: Run) -> bool:
    return run.backend.version != UNVERIFIED
