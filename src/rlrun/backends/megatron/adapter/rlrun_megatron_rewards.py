"""Applies the run's policy for failed rewards to each step. Every rank has the rollouts, but only rank 0 a grader."""

from __future__ import annotations

from typing import Any

import rlrun_megatron_samples
import torch
from rlrun_megatron_hooks import LOOP, Hook, around


@around(f"{LOOP}:get_environment_rollouts")
def _settle_rollouts(collect: Hook, *args: Any, **kwargs: Any) -> Any:
    import rlrun_reward  # The doctor imports this file too, outside any run.

    collected = collect(*args, **kwargs)
    kept = [rollout for group in collected[0] for rollout in group]
    rewards: list[Any] = [None] * len(kept)
    if torch.distributed.get_rank() == 0:
        drawn = [*kept, *(rollout for group in rlrun_megatron_samples.dropped for rollout in group)]
        graded = [rollout for rollout in drawn if hasattr(rollout, "grade")]
        results = rlrun_reward.settle([rlrun_reward.Result.of(*rollout.grade) for rollout in graded])
        for rollout, result in zip(graded, results, strict=True):
            rollout.grade, rollout.reward = grade_of(result), float(result.reward)
        rewards = [rollout.reward for rollout in kept]
    torch.distributed.broadcast_object_list(rewards, src=0)
    for rollout, reward in zip(kept, rewards, strict=True):
        rollout.reward = reward
    return collected


def grade_of(result: Any) -> list[Any]:
    """Return a result as the plain values that a rollout can carry."""
    return [result.score, result.reward, list(result.failure or ()), result.extras]
