"""slime's `--custom-rm-path`: the run's reward, less the overlong penalty in training."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

import rlrun_reward
import rlrun_slime_samples


async def reward(args: Any, sample: Any, **_: Any) -> float | list[float]:
    """Grade a sample, or a list of them, which slime passes with `--group-rm` or a generator that fans out."""
    if isinstance(sample, list):
        return list(await asyncio.gather(*map(_reward_of, sample)))
    return await _reward_of(sample)


def settle_step(args: Any, groups: Sequence[Sequence[Any]], data_source: object) -> None:
    """Resolve a step's failed rewards. This is slime's `--rollout-all-samples-process-path`."""
    settle(rlrun_slime_samples.flattened(groups))
    rlrun_slime_samples.note_drawn(args, groups, data_source)


def settle(samples: Sequence[Any]) -> list[float]:
    """Give the failed samples their final rewards, and return the scores of all samples."""
    graded = [sample for sample in samples if "raw_reward" in sample.metadata]
    for sample, result in zip(graded, rlrun_reward.settle(list(map(result_of, graded))), strict=True):
        sample.reward = keep(sample, result)
    return [sample.metadata.get("raw_reward", sample.reward) for sample in samples]


def result_of(sample: Any) -> Any:
    kept = sample.metadata
    return rlrun_reward.Result.of(kept["raw_reward"], sample.reward, kept.get("failure"), kept.get("reward_parts"))


async def _reward_of(sample: Any) -> float:
    tokens = sample.response_length if sample.metadata.get("split") == "train" else 0
    return keep(sample, await rlrun_reward.score_async(sample.response, sample.label, response_tokens=tokens))


def keep(sample: Any, result: Any) -> float:
    # slime logs `raw_reward` in place of the reward that it trains on.
    kept = {"raw_reward": result.score, "failure": list(result.failure or ()), "reward_parts": result.extras}
    sample.metadata = {**sample.metadata, **kept}
    return float(result.reward)
