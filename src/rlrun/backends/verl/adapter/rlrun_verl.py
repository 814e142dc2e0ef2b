"""verl's `custom_reward_function`, which hands each response to the run's reward.

The reward's parts travel as one string: verl fails on dicts whose keys differ within a batch. verl adds the overlong
penalty itself, and reports the score without it as `acc`.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# verl loads this file by its path.
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

import rlrun_reward


async def compute_score(solution_str: str, ground_truth: str, **_: object) -> dict[str, Any]:
    return as_dict(await rlrun_reward.score_async(solution_str, ground_truth))


def as_dict(result: Any) -> dict[str, Any]:
    """Convert a result to verl's dict. The failure is a string, since verl does not average those."""
    failure = f"{result.failure.kind} {result.failure.message}" if result.failure else ""
    score = float(result.score)
    return {"score": score, "acc": score, "failure": failure, "parts": json.dumps(result.extras)}


def settle(
    dicts: Sequence[Mapping[str, Any]], rewards: Sequence[float], call_of: Callable[[int], tuple[str, str]]
) -> list[Any]:
    """Return the final results of a batch. `call_of` gives a response and its problem."""
    results = []
    for index, (given, reward) in enumerate(zip(dicts, rewards, strict=True)):
        score, (kind, _, message) = given.get("acc", reward), given.get("failure", "").partition(" ")
        failure = rlrun_reward.Failure(kind, message, *call_of(index), score - reward) if kind else None
        results.append(rlrun_reward.Result(score, reward, json.loads(given.get("parts", "{}")), failure))
    return rlrun_reward.settle(results)
