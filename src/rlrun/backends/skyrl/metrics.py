"""SkyRL's names for the metrics, in the file that the adapter writes. Its console rounds them to four decimals."""

from __future__ import annotations

from rlrun.backends.skyrl.dialects import dialect_of
from rlrun.config.schema import Run
from rlrun.runtime.feed import Feed

_FILE = "skyrl-metrics.jsonl"
_CURRENT = {
    "reward": "reward/avg_raw_reward",
    "eval_reward": "eval/all/avg_score",
    "entropy": "policy/policy_entropy",
    "clip_fraction": "policy/loss_metrics/clip_ratio",
    "response_tokens": "generate/avg_assistant_tokens",
    "loss": "policy/final_loss",
    "grad_norm": "policy/grad_norm",
    "lr": "policy/policy_lr",
}
_LEGACY = {
    **_CURRENT,
    "clip_fraction": "policy/ppo_clip_ratio",
    "response_tokens": "generate/avg_num_tokens",
    "grad_norm": "policy/raw_grad_norm",
}


def feeds(run: Run) -> list[Feed]:
    """A step's whole record, and else what was known of it when it was saved."""
    algorithm, names = run.algorithm, dict(_LEGACY if dialect_of(run).is_legacy else _CURRENT)
    if run.env.is_portable or run.overlong_buffer_tokens or algorithm.dynamic_sampling:
        names["reward"] = "reward/avg_env_score"
    # The Megatron engine reports a KL of 0 where there is no reference.
    if algorithm.uses_reference:
        names["kl"] = "policy/policy_kl" if algorithm.kl_beta else "loss/avg_kl"
    # At another temperature, vLLM reports probabilities that it did not sample from.
    if run.rollout.temperature == 1 and not dialect_of(run).is_legacy:
        names["logprob_gap"] = "policy/rollout_train_logprobs_abs_diff_mean"
    return [
        Feed(names, _FILE, ends_step=True),
        Feed({metric: f"saving/{name}" for metric, name in names.items()}, _FILE),
    ]
