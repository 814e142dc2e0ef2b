"""The agent through which Megatron-RL trains on a portable env."""

from __future__ import annotations

import asyncio
import itertools
import json
import random
import sys
from array import array
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from statistics import pstdev
from typing import Any

import rlrun_megatron_prompts
import rlrun_megatron_samples
import rlrun_reward
from megatron.rl import GenericGenerationArgs
from megatron.rl.agent.reward_only_agent import RewardOnlyAgent, RewardOnlyEvaluationResponse
from megatron.rl.inference import LLMChatMessage
from megatron.training import get_args, get_tokenizer
from rlrun_megatron_engine import RESPONSE_LIMIT
from rlrun_megatron_rewards import grade_of

Golden = dict[str, Any]
"""What Megatron carries from a prompt to its reward."""

# Megatron turns a temperature of 0 into 1 and drops top-k. So small a nucleus holds only the likeliest token.
_GREEDY = {"temperature": 1.0, "top_p": 1e-6}
_FLAT = 1e-6
"""Megatron filters out a group whose rewards deviate by no more."""
_last_response: ContextVar[Any] = ContextVar("last_response")


class RlrunAgent(RewardOnlyAgent):
    """A Megatron-RL agent that serves the run's prompts and grades with its reward."""

    env_id: str = "rlrun"
    train_file: str
    eval_file: str
    eval_samples: int
    eval_temperature: float
    eval_top_p: float
    max_prompt_tokens: int
    max_response_tokens: int | None
    is_in_order: bool = False

    async def get_prompt(self, validation: bool = False) -> tuple[list[Any], Golden]:
        path = self.eval_file if validation else self.train_file
        starts = _row_starts(path, self.max_prompt_tokens)
        if self.is_in_order and not validation:
            return _problem(path, starts[next(_positions()) % len(starts)])
        return _problem(path, random.choice(starts))  # Megatron seeds `random`, and keeps its state in a checkpoint.

    async def get_rollout_response(self, request: Any, inference_request: Any) -> Any:
        RESPONSE_LIMIT.set(self.max_response_tokens)
        _last_response.set(await super().get_rollout_response(request, inference_request))
        return _last_response.get()

    async def get_trajectory_reward(self, responses: Sequence[Any], conversation: Any, golden: Golden) -> float:
        """Grade a response with the overlong penalty. Only training calls this."""
        last = responses[-1]
        tokens = len(last.token_ids) - last.prompt_length
        result = await rlrun_reward.score_async(last.response.content, golden["problem"], response_tokens=tokens)
        golden["result"] = result
        return float(result.reward)

    async def _rollout_from_episode(self, request: Any, episode: Any, golden: Golden) -> Any:
        """Attach the grade and what was graded to the rollout."""
        own = dict(golden)  # A group shares one.
        rollout = await super()._rollout_from_episode(request, episode, own)
        rollout.grade, rollout.call = grade_of(own["result"]), _call(golden, episode.responses[-1])
        rollout.generation_cap = self.max_response_tokens  # Or Megatron takes a cut-off response for a fault.
        note_if_dropped(rollout, request, golden)
        return rollout

    async def evaluation_prompts(self, num_prompts: int, validation: bool = False) -> list[tuple[list[Any], Golden]]:
        """Return all held-out prompts, as on every backend."""
        return [_problem(self.eval_file, start) for start in _row_starts(self.eval_file, self.max_prompt_tokens)]

    async def evaluation(self, prompt: Any, golden: Golden, request: Any) -> Any:
        """Evaluate a prompt by its mean reward. Megatron's version counts how many of 32 samples earn exactly 1."""
        temperature = rlrun_reward.tag_of(golden["problem"]).get("temperature", self.eval_temperature)
        sampling = {"temperature": temperature, "top_p": self.eval_top_p} if temperature else _GREEDY
        arguments = request.generation_args.add(GenericGenerationArgs(**sampling))
        request = request.model_copy(update={"generation_args": arguments})
        samples = await asyncio.gather(*(self._evaluation(prompt, golden, request) for _ in range(self.eval_samples)))
        results = [result for sample in samples for result in sample.results]
        return RewardOnlyEvaluationResponse(results=results, env_id=self.env_id)

    async def run_evaluation(self, request: Any) -> Any:
        response = await super().run_evaluation(request)
        results = [rlrun_reward.Result.of(*one.grade) for one in response.results]
        for one, result in zip(response.results, rlrun_reward.settle(results), strict=True):
            one.grade, one.reward = grade_of(result), float(result.score)
        rlrun_megatron_samples.record_evaluation(response.results, self.eval_samples)
        return response

    async def _evaluation(self, prompt: Any, golden: Golden, request: Any) -> Any:
        own = dict(golden)
        response = await super()._evaluation(prompt, own, request)
        (result,) = response.results
        result.grade, result.call = grade_of(own["result"]), _call(golden, _last_response.get())
        return response

    async def get_reward(self, response: str, golden: Golden, finish_reason: str) -> float:
        golden["result"] = await rlrun_reward.score_async(response, golden["problem"])
        return float(golden["result"].score)


def note_if_dropped(rollout: Any, request: Any, golden: Golden) -> None:
    """Keep for the log a group that Megatron will filter out."""
    group = golden.setdefault("group", [])
    group.append(rollout)
    is_tested = getattr(request, "filter_groups_with_same_reward", False) and len(group) == request.rollouts_per_group
    if is_tested and pstdev(one.reward for one in group) <= _FLAT:
        rlrun_megatron_samples.dropped.append(group)


def _call(golden: Golden, response: Any) -> list[Any]:
    """Return the problem, the response, its length and how it ended."""
    # Megatron says "length" also where the last token that fits is the end token.
    finish = (
        "length" if response.finish_reason == "length" and response.token_ids[-1] != get_tokenizer().eod else "stop"
    )
    return [golden["problem"], response.response.content, len(response.token_ids) - response.prompt_length, finish]


@cache
def _positions() -> Iterator[int]:
    """Count through the rows, from where the steps before this process left off."""
    args = get_args()
    return itertools.count(rlrun_megatron_samples.step_of(args.curr_iteration) * args.grpo_prompts_per_step)


@cache  # Megatron builds a new agent for each evaluation.
def _row_starts(path: str, limit: int) -> Sequence[int]:
    """Return the offsets of the rows whose prompts fit the limit. The engine fails on a prompt that leaves no room."""
    starts, rows, at = array("Q"), 0, 0
    with Path(path).open("rb") as file:
        for line in file:
            if rlrun_megatron_prompts.length(json.loads(line)["prompt"]) <= limit:
                starts.append(at)
            rows, at = rows + 1, at + len(line)
    longer = f"{rows - len(starts)} of the {rows} prompts in {Path(path).name} have more than {limit} tokens"
    if not starts:
        raise ValueError(f"{longer}. Raise rollout.max_prompt_tokens, or rollout.max_total_tokens.")
    if len(starts) < rows:
        print(f"{longer}, and are left out.", file=sys.stderr)
    return starts


def _problem(path: str, start: int) -> tuple[list[Any], Golden]:
    with Path(path).open("rb") as file:
        file.seek(start)
        row = json.loads(file.readline())
    messages = [LLMChatMessage(**message) for message in row["prompt"]]
    return messages, {"problem": row["problem"], "problem_id": str(start)}
