"""The settings that the embedded trainer has. What a key means there is what it means in rlrun."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rlrun.backends.embedded.options import MAX_SAMPLING_ROUNDS
from rlrun.backends.support import Support, differs, exact, unsupported
from rlrun.config.schema import Run
from rlrun.findings import Finding, difference

_COMPUTED = (
    *("algorithm.clamp_eps_lower", "algorithm.clamp_eps_upper", "algorithm.dual_clip", "algorithm.group_size"),
    *("algorithm.prompts_per_step", "algorithm.minibatches", "algorithm.passes", "algorithm.kl_beta"),
    *("algorithm.kl_reward_beta", "algorithm.entropy_bonus", "algorithm.tis_cap", "algorithm.overlong_fraction"),
    *("algorithm.overlong_penalty", "algorithm.normalize_by_std", "algorithm.loss_divisor"),
    *("rollout.temperature", "rollout.top_p", "rollout.max_prompt_tokens", "rollout.max_response_tokens"),
    *("rollout.top_k", "rollout.stop", "rollout.thinking", "rollout.chat_template_kwargs"),
    *("rollout.max_total_tokens", "rollout.eval_temperature", "rollout.eval_top_p", "rollout.eval_samples"),
    *("optim.lr", "optim.warmup_steps", "optim.weight_decay", "optim.grad_clip", "optim.adam_beta1"),
    *("optim.adam_beta2", "optim.adam_eps", "optim.micro_batch_size", "optim.micro_batch_tokens"),
    *("model.lora.rank", "model.lora.alpha", "model.recompute", "env.shuffle", "run.seed", "run.steps", "run.epochs"),
)
_OF_CLUSTERS = (
    *(f"model.parallel.{size}" for size in ("tensor", "pipeline", "context", "expert")),
    *(f"rollout.{key}" for key in ("engine", "engine_gpus", "engine_memory_fraction", "separate_gpus")),
    *("rollout.asynchronous", "rollout.partial", "optim.offload", "hardware.nodes", "hardware.reserved_gpus"),
    *("backend.engine", "backend.version", "backend.checkout"),
)
CELLS: Mapping[str, Support] = {
    **dict.fromkeys(_COMPUTED, exact("computed")),
    **dict.fromkeys(_OF_CLUSTERS, unsupported("One device", "computed")),
    "algorithm.policy_loss": exact("computed", only=("ppo", "gspo", "cispo")),
    "algorithm.kl_estimator": exact("computed", only=("k1", "k2", "k3")),
    "algorithm.baseline": exact("computed", only=("group_mean", "leave_one_out", "batch_mean")),
    "algorithm.loss_aggregation": exact("computed", only=("token_mean", "sequence_mean", "constant")),
    "algorithm.dynamic_sampling": differs("computed", f"After {MAX_SAMPLING_ROUNDS} batches it trains on what it has"),
    "rollout.max_turns": unsupported("Only in episodes", "computed"),
    "optim.schedule": exact("computed", only=("constant", "cosine", "linear")),
    "hardware.gpus_per_node": exact("computed", only=(0, 1)),
}


def differences(run: Run) -> Iterator[Finding]:
    if run.algorithm.dynamic_sampling:
        message = f"After {MAX_SAMPLING_ROUNDS} batches of prompts, a step trains on the groups that it has."
        yield difference("dynamic-sampling-differs", message, "algorithm.dynamic_sampling")
