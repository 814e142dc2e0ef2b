"""verl's `custom_reward_function`, which hands each response to the run's reward.

It returns a bare number: verl fails on dicts whose keys differ within a batch. verl adds the overlong penalty itself.
"""

from __future__ import annotations

import os
import sys

# verl loads this file by its path.
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

import rlrun_reward


def compute_score(solution_str: str, ground_truth: str, **_: object) -> float:
    """For verl 0.4.1, which cannot await."""
    return float(rlrun_reward.score(solution_str, ground_truth).score)


async def compute_score_async(solution_str: str, ground_truth: str, **_: object) -> float:
    return float((await rlrun_reward.score_async(solution_str, ground_truth)).score)
