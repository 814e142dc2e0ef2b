"""The agent for an env with an interaction or tools. Megatron's own turns go through text."""

from __future__ import annotations

from typing import Any

import rlrun_megatron_agent
import rlrun_reward
from megatron.rl.agent.api import RewardEvaluationResult, TokenRollout
from megatron.rl.agent.reward_only_agent import RewardOnlyEvaluationResponse
from megatron.rl.inference import LLMChatMessage
from megatron.training import get_tokenizer
from rlrun_megatron_agent import Golden
from rlrun_megatron_engine import sampling_fields
from rlrun_megatron_rewards import grade_of


class RlrunAgent(rlrun_megatron_agent.RlrunAgent):
    """Plays each episode through the engine's route that takes tokens."""

    async def _run_episode(self, request: Any, *, prompt: Any, golden: Golden, is_trained: bool = True) -> Any:
        client, given = request.inference_interface._openai_client, request.generation_args
        sampling = {"temperature": given.temperature or 1.0, "top_p": given.top_p or 0.0, "logprobs": 0}

        async def generate(tokens: list[int], limit: int) -> Any:
            fields = sampling_fields(given.top_p)
            answer = await client.completions.create(
                model="", prompt=tokens, max_tokens=limit, extra_body=fields, **sampling
            )
            (choice,) = answer.choices
            return rlrun_reward.Turn(choice.generation_token_ids, choice.generation_log_probs, answer.id)

        messages = [{"role": one.role, "content": one.content} for one in prompt]
        player = rlrun_reward.own_player(get_tokenizer()._tokenizer.tokenizer)
        return await player.play(messages, golden["problem"], generate, is_trained=is_trained)

    async def _rollout_from_episode(self, request: Any, played: Any, golden: Golden) -> Any:
        """Megatron wants all the tokens so far for each turn. It joins turns again that continue one another."""
        episode, result = played
        tokens, trajectory, masks = list(episode.prompt), [], []
        for before, turn in episode.turns:
            masks.append([False] * (len(tokens) + len(before)) + [True] * len(turn.tokens))
            trajectory.append(tokens := [*tokens, *before, *turn.tokens])
        turns = [turn for _, turn in episode.turns]
        rollout = TokenRollout(
            trajectory=trajectory,
            generation_mask=masks,
            logprobs=[turn.log_probs for turn in turns],
            completion_ids=[turn.native for turn in turns],
            generation_cap=len(turns[-1].tokens),  # Or Megatron takes a cut-off turn for a fault.
            reward=float(result.reward),
            env_id=self.env_id,
            problem_id=golden["problem_id"],
        )
        rollout.grade, rollout.played = grade_of(result), [golden["problem"], episode.transcript]
        rlrun_megatron_agent.note_if_dropped(rollout, request, golden)
        return rollout

    async def _evaluation(self, prompt: Any, golden: Golden, request: Any) -> Any:
        episode, result = await self._run_episode(request, prompt=prompt, golden=golden, is_trained=False)
        one = RewardEvaluationResult(
            env_id=self.env_id,
            prompt=prompt,
            response=LLMChatMessage(role="assistant", content=episode.reply),
            reward=float(result.score),
            problem_id=golden["problem_id"],
        )
        one.grade, one.played = grade_of(result), [golden["problem"], episode.transcript]
        return RewardOnlyEvaluationResponse(results=[one], env_id=self.env_id)
