"""verl's `custom_reward_function`, which hands each response to the run's reward.

The reward's other numbers are left out: verl fails on dicts whose keys differ within a batch. verl adds the overlong
penalty itself, and reports the score without it as `acc`.
"""

from __future__ import annotations

import os
import sys

# verl loads this file by its path.
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

import rlrun_reward


def compute_score(solution_str: str, ground_truth: str, **_: object) -> dict[str, float]:
    """For verl 0.4.1, which cannot await, and makes no `acc` of a bare number."""
    return dict.fromkeys(("score", "acc"), float(rlrun_reward.score(solution_str, ground_truth).score))


async def compute_score_async(solution_str: str, ground_truth: str, **_: object) -> float:
    return float((await rlrun_reward.score_async(solution_str, ground_truth)).score)
