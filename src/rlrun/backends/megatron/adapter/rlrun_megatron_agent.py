"""A Megatron-RL agent that asks the run's prompts and grades with its reward."""

from __future__ import annotations

import asyncio
import json
import random
from array import array
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import rlrun_reward
from megatron.rl import GenericGenerationArgs
from megatron.rl.agent.reward_only_agent import RewardOnlyAgent, RewardOnlyEvaluationResponse
from megatron.rl.inference import LLMChatMessage

Golden = dict[str, Any]
"""What Megatron carries from a prompt to its reward."""

# Megatron turns a temperature of 0 into 1 and drops top-k. So small a nucleus holds only the likeliest token.
_GREEDY = {"temperature": 1.0, "top_p": 1e-6}


class RlrunAgent(RewardOnlyAgent):
    env_id: str = "rlrun"
    train_file: str
    eval_file: str
    eval_samples: int
    eval_temperature: float
    eval_top_p: float

    async def get_prompt(self, validation: bool = False) -> tuple[list[Any], Golden]:
        # Megatron seeds `random`, and keeps its state in a checkpoint.
        path = self.eval_file if validation else self.train_file
        return _problem(path, random.randrange(_length(path)))

    async def get_trajectory_reward(self, responses: Sequence[Any], conversation: Any, golden: Golden) -> float:
        """Only training comes this way."""
        last = responses[-1]
        tokens = len(last.token_ids) - last.prompt_length
        result = await rlrun_reward.score_async(last.response.content, golden["problem"], response_tokens=tokens)
        golden["score"] = result.score
        return float(result.reward)

    async def _rollout_from_episode(self, request: Any, episode: Any, golden: Golden) -> Any:
        """The score before the penalty travels with the rollout, to the rank that reports it."""
        own = dict(golden)  # A group shares one.
        rollout = await super()._rollout_from_episode(request, episode, own)
        rollout.score = own["score"]
        return rollout

    async def evaluation_prompts(self, num_prompts: int, validation: bool = False) -> list[tuple[list[Any], Golden]]:
        """All that are held out, as on every backend."""
        return [_problem(self.eval_file, index) for index in range(_length(self.eval_file))]

    async def evaluation(self, prompt: Any, golden: Golden, request: Any) -> Any:
        """The mean reward. Megatron's own counts how many of 32 samples earn exactly 1."""
        sampling = (
            {"temperature": self.eval_temperature, "top_p": self.eval_top_p} if self.eval_temperature else _GREEDY
        )
        arguments = request.generation_args.add(GenericGenerationArgs(**sampling))
        request = request.model_copy(update={"generation_args": arguments})
        samples = await asyncio.gather(*(self._evaluation(prompt, golden, request) for _ in range(self.eval_samples)))
        results = [result for sample in samples for result in sample.results]
        return RewardOnlyEvaluationResponse(results=results, env_id=self.env_id)

    async def get_reward(self, response: str, golden: Golden, finish_reason: str) -> float:
        return float((await rlrun_reward.score_async(response, golden["problem"])).score)


@cache  # Megatron builds a new agent for each evaluation.
def _line_starts(path: str) -> Sequence[int]:
    with Path(path).open("rb") as file:
        return array("Q", accumulate(map(len, file), initial=0))


def _length(path: str) -> int:
    return len(_line_starts(path)) - 1


def _problem(path: str, index: int) -> tuple[list[Any], Golden]:
    with Path(path).open("rb") as file:
        file.seek(_line_starts(path)[index])
        row = json.loads(file.readline())
    messages = [LLMChatMessage(**message) for message in row["prompt"]]
    return messages, {"problem": row["problem"], "problem_id": str(index)}
