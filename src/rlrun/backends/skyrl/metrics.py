"""SkyRL's names for the metrics, in the file that the adapter writes. Its console rounds them to four decimals."""

from __future__ import annotations

from rlrun.backends.skyrl.versions import version_of
from rlrun.config.schema import Run
from rlrun.runtime.feed import Feed

_FILE = "skyrl-metrics.jsonl"


def feeds(run: Run) -> list[Feed]:
    """Read a step's whole record, and else what was known of it when it was saved."""
    algorithm, names = run.algorithm, dict(version_of(run).metrics)
    # The Megatron engine reports a KL of 0 where there is no reference.
    if algorithm.uses_reference:
        names["kl"] = "policy/policy_kl" if algorithm.kl_beta else "loss/avg_kl"
    # At another temperature, vLLM reports probabilities that it did not sample from.
    if run.rollout.temperature != 1:
        names.pop("logprob_gap", None)
    return [
        Feed(names, _FILE, ends_step=True),
        Feed({metric: f"saving/{name}" for metric, name in names.items()}, _FILE),
    ]
