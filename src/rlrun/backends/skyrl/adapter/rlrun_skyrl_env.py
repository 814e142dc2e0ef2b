"""The run's reward function as a SkyRL env of one turn."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import rlrun_reward
from skyrl_gym.envs.base_text_env import BaseTextEnv


class RewardEnv(BaseTextEnv):
    has_graded = False
    """Whether any instance in this process has."""

    def __init__(self, env_config: object, extras: Mapping[str, Any]) -> None:
        super().__init__()
        self._problem = extras["problem"]
        self._metrics: dict[str, float] = {}

    def step(self, action: str) -> dict[str, Any]:
        result = rlrun_reward.score(action, self._problem)
        self._metrics, RewardEnv.has_graded = dict(result.extras), True
        return {"observations": [], "reward": result.reward, "done": True, "metadata": {}}

    def get_metrics(self) -> dict[str, float]:
        return self._metrics
