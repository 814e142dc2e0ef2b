"""A portable env, once it has been read."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from rlrun import envs
from rlrun.envs.reward_code import RewardCode
from rlrun.envs.sets import Data


@dataclass(frozen=True)
class Contents:
    """An env's scanned data and its rewards' code."""

    data: Data
    reward: RewardCode
    other_rewards: tuple[RewardCode, ...] = ()
    """Those that named sets bring."""

    @property
    def rewards(self) -> tuple[RewardCode, ...]:
        return (self.reward, *self.other_rewards)

    @property
    def is_built_in(self) -> bool:
        """Whether the data is one built-in set for each split."""
        sources = [one.scan.source for one in self.data.sets]
        return not self.data.is_named and all(len(one.origins) == 1 and not one.files for one in sources)

    @property
    def digests(self) -> dict[str, str]:
        """The id's digests. A built-in reward's first version has none, and plain built-in data has one in all."""
        reward = {} if self.reward.version == 1 else {"env.reward": self.reward.digest}
        if self.other_rewards:
            of_each_set = " ".join(self.rewards[one.reward].digest for one in self.data.sets)
            reward = {"env.reward": hashlib.sha256(of_each_set.encode()).hexdigest()}
        train, held_out = self.data.train[0].scan.source, self.data.eval[0].scan.source
        if self.is_built_in and not (train.columns.template or train.system_prompt):
            return {"env.train_data": envs.load(train.origins[0], held_out.origins[0]).digest, **reward}
        return self.data.digests([code.digest for code in self.rewards]) | reward
