"""Megatron's numbers, from the file that the entry script keeps. It counts optimiser updates."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun.config.schema import Run
from rlrun.runtime.feed import Feed

FILE = "megatron-metrics.jsonl"

_PREFERRED = {"reward": "mean_score", "eval_reward": "aime_eval_mean_pass_at_1"}
"""The reward before the overlong penalty; and AIME, where Megatron's envs evaluate on it beside their own rows."""
_NAMES = {
    "reward": "mean_reward",
    "eval_reward": ".*_eval_mean_(reward|pass_at_1)",
    "response_tokens": "response_tokens",
    "logprob_gap": "logprob_gap",
    "loss": "lm loss",
    "kl": "rl/kl_term",
    "clip_fraction": "rl/truncated_from_(above|below)",
    "grad_norm": "grad-norm",
    "lr": "learning-rate",
}
"""`rl/entropy_term` is left out: it is -p log p of the sampled token, and no entropy."""


def feeds(run: Run) -> Iterator[Feed]:
    for names in (_PREFERRED, _NAMES):
        yield Feed(names, file=FILE, units_per_step=run.algorithm.updates_per_step, summed=("clip_fraction",))
