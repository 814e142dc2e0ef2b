"""verl's agent loop for an env with an interaction or tools."""

from __future__ import annotations

import json
import uuid
from typing import Any

import rlrun_reward
import rlrun_verl
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput


class EpisodeLoop(AgentLoopBase):
    """Plays one episode. It is not `@register`ed, which would replace the entry that names this module."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        request = uuid.uuid4().hex  # One for all turns keeps them on the server that has their cache.

        async def generate(tokens: list[int], limit: int) -> Any:
            sampling = sampling_params | {"max_tokens": limit}
            output = await self.server_manager.generate(request_id=request, prompt_ids=tokens, sampling_params=sampling)
            return rlrun_reward.Turn(output.token_ids, output.log_probs or None, output.extra_fields)

        player = rlrun_reward.own_player(self.tokenizer, self.rollout_config.agent.num_workers)
        messages, problem = list(map(dict, row["raw_prompt"])), row["reward_model"]["ground_truth"]
        episode, result = await player.play(
            messages, problem, generate, is_trained=row["extra_info"]["split"] == "train"
        )
        first, last = episode.turns[0][1].native, episode.turns[-1][1].native
        graded = {"reward_extra_info": rlrun_verl.as_dict(result), "transcript": json.dumps(episode.transcript)}
        return AgentLoopOutput(
            prompt_ids=episode.prompt,
            response_ids=episode.response,
            response_mask=episode.mask,
            response_logprobs=episode.log_probs,
            reward_score=result.reward,
            num_turns=2 * len(episode.turns),
            metrics={},
            extra_fields=last | {"min_global_steps": first.get("min_global_steps"), **graded},
        )
