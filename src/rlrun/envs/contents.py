"""A portable env, once it has been read."""

from __future__ import annotations

from dataclasses import dataclass

from rlrun import envs
from rlrun.envs.reward_code import RewardCode
from rlrun.envs.sources import Data


@dataclass(frozen=True)
class Contents:
    """An env's scanned data and its reward's code."""

    data: Data
    reward: RewardCode

    @property
    def digests(self) -> dict[str, str]:
        """The id's digests. A built-in reward's first version has none, and plain built-in data has one in all."""
        reward = {} if self.reward.version == 1 else {"env.reward": self.reward.digest}
        train, held_out = self.data.train.source, self.data.eval and self.data.eval.source.origin
        if isinstance(train.origin, str) and isinstance(held_out, str) and not (train.template or train.system_prompt):
            return {"env.train_data": envs.load(train.origin, held_out).digest, **reward}
        return self.data.digests | reward
