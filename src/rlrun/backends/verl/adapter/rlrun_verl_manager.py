"""The `custom_reward_function` for verl 0.4.1, whose reward manager grades a whole batch and cannot await."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

# verl loads this file by its path.
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

import rlrun_reward
import rlrun_verl
from verl.workers.reward_manager import DAPORewardManager, NaiveRewardManager


def compute_score(solution_str: str, ground_truth: str, **_: object) -> dict[str, Any]:
    return dict(rlrun_verl.as_dict(rlrun_reward.score(solution_str, ground_truth)))


def _settling(grade: Any) -> Any:
    @functools.wraps(grade)
    def grade_and_settle(manager: Any, data: Any, return_dict: bool = False) -> Any:
        graded = grade(manager, data, return_dict=True)
        rewards, columns = graded["reward_tensor"], graded.get("reward_extra_info", {})
        if any(columns.get("failure", ())):
            lengths = data.batch["attention_mask"][:, -rewards.shape[1] :].sum(dim=1)

            def call_of(index: int) -> tuple[str, str]:
                tokens, row = data.batch["responses"][index, : lengths[index]], data.non_tensor_batch["reward_model"]
                return manager.tokenizer.decode(tokens, skip_special_tokens=True), row[index]["ground_truth"]

            dicts = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
            for index, result in enumerate(rlrun_verl.settle(dicts, rewards.sum(dim=1).tolist(), call_of)):
                if dicts[index]["failure"]:
                    rewards[index, lengths[index] - 1] = result.reward
                    columns["score"][index] = columns["acc"][index] = result.score
        return graded if return_dict else rewards

    return grade_and_settle


for _manager in (NaiveRewardManager, DAPORewardManager):
    if not hasattr(_manager.__call__, "__wrapped__"):  # verl loads this once for training and once for evaluation.
        _manager.__call__ = _settling(_manager.__call__)
