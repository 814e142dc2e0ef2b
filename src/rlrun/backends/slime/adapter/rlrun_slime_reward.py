"""slime's `--custom-rm-path`: the run's reward, less the overlong penalty in training."""

from __future__ import annotations

import asyncio
from typing import Any

import rlrun_reward


async def reward(args: Any, sample: Any, **_: Any) -> float | list[float]:
    """With `--group-rm`, or a generator that fans out, slime passes a list of samples and wants a list back."""
    if isinstance(sample, list):
        return list(await asyncio.gather(*map(_reward_of, sample)))
    return await _reward_of(sample)


async def _reward_of(sample: Any) -> float:
    tokens = sample.response_length if sample.metadata.get("split") == "train" else 0
    result = await rlrun_reward.score_async(sample.response, sample.label, response_tokens=tokens)
    # slime logs this in place of the reward that it trains on.
    sample.metadata = {**sample.metadata, "raw_reward": result.score}
    return float(result.reward)
