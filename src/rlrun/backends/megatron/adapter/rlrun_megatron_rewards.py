"""Applies the run's policy for failed rewards to each step. Every rank has the rollouts, but only rank 0 a grader."""

from __future__ import annotations

from typing import Any

import torch
from rlrun_megatron_hooks import LOOP, Hook, around


@around(f"{LOOP}:get_environment_rollouts")
def _settle_rollouts(collect: Hook, *args: Any, **kwargs: Any) -> Any:
    import rlrun_reward  # The doctor imports this file too, outside any run.

    collected = collect(*args, **kwargs)
    rollouts = [rollout for group in collected[0] for rollout in group]
    if any(getattr(rollout, "failure", None) for rollout in rollouts):
        results = [rlrun_reward.Result.of(one.score, one.reward, one.failure) for one in rollouts]
        if torch.distributed.get_rank() == 0:
            results = rlrun_reward.settle(results)
        torch.distributed.broadcast_object_list(results, src=0)
        for rollout, result in zip(rollouts, results, strict=True):
            rollout.score, rollout.reward = result.score, float(result.reward)
    return collected
