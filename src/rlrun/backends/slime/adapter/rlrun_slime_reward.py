"""slime's `--custom-rm-path`: the run's reward, less the overlong penalty in training."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

import rlrun_reward


async def reward(args: Any, sample: Any, **_: Any) -> float | list[float]:
    """Grade a sample, or a list of them, which slime passes with `--group-rm` or a generator that fans out."""
    if isinstance(sample, list):
        return list(await asyncio.gather(*map(_reward_of, sample)))
    return await _reward_of(sample)


def settle_step(args: Any, groups: Sequence[Sequence[Any]], data_source: object) -> None:
    """Resolve a step's failed rewards. This is slime's `--rollout-all-samples-process-path`."""
    settle([one for group in groups for sample in group for one in (sample if isinstance(sample, list) else [sample])])


def settle(samples: Sequence[Any]) -> list[float]:
    """Give the failed samples their final rewards, and return the scores of all samples."""
    graded = [sample for sample in samples if "raw_reward" in sample.metadata]
    results = [
        rlrun_reward.Result.of(one.metadata["raw_reward"], one.reward, one.metadata.get("failure")) for one in graded
    ]
    for sample, result in zip(graded, rlrun_reward.settle(results), strict=True):
        sample.reward = _keep(sample, result)
    return [sample.metadata.get("raw_reward", sample.reward) for sample in samples]


async def _reward_of(sample: Any) -> float:
    tokens = sample.response_length if sample.metadata.get("split") == "train" else 0
    return _keep(sample, await rlrun_reward.score_async(sample.response, sample.label, response_tokens=tokens))


def _keep(sample: Any, result: Any) -> float:
    # slime logs `raw_reward` in place of the reward that it trains on.
    sample.metadata = {**sample.metadata, "raw_reward": result.score, "failure": list(result.failure or ())}
    return float(result.reward)
