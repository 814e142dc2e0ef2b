"""A portable env, once it has been read."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from rlrun import envs
from rlrun.envs.agent_code import AgentCode
from rlrun.envs.reward_code import RewardCode
from rlrun.envs.sets import Data


@dataclass(frozen=True)
class Contents:
    """An env's scanned data, and the code of its rewards, interactions and tools."""

    data: Data
    rewards: tuple[RewardCode, ...]
    agents: tuple[AgentCode, ...] = ()

    @property
    def is_built_in(self) -> bool:
        """Whether the data is one built-in set for each split."""
        sources = [one.scan.source for one in self.data.sets]
        return not self.data.is_named and all(len(one.origins) == 1 and not one.files for one in sources)

    @property
    def has_users_code(self) -> bool:
        return not all(code.is_built_in for codes in (self.rewards, self.agents) for code in codes)

    @property
    def digests(self) -> dict[str, str]:
        """The id's digests. A built-in reward's first version has none, and plain built-in data has one in all."""
        code = {}
        if len(self.rewards) > 1:
            code["env.reward"] = _of_each_set(self.rewards, (one.reward for one in self.data.sets))
        elif self.rewards and self.rewards[0].version != 1:
            code["env.reward"] = self.rewards[0].digest
        if self.agents:
            code[self.agents[0].key] = _of_each_set(self.agents, (one.agent for one in self.data.sets))
        train, held_out = self.data.train[0].scan.source, self.data.eval[0].scan.source
        if self.is_built_in and not (train.columns.template or train.system_prompt):
            return {"env.train_data": envs.load(train.origins[0], held_out.origins[0]).digest, **code}
        return self.data.digests([one.digest for one in self.rewards]) | code


def _of_each_set(codes: tuple[RewardCode, ...] | tuple[AgentCode, ...], places: Iterable[int | None]) -> str:
    return hashlib.sha256(" ".join("" if at is None else codes[at].digest for at in places).encode()).hexdigest()
