"""Plays an env's episodes in place of the agent loop of SkyRL's generator, which still batches and measures them."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any

import rlrun_reward
import rlrun_skyrl_env
from skyrl.train.generators.skyrl_gym_generator import TrajectoryOutput


def use(generator: Any) -> None:
    client = generator.inference_engine_client

    async def agent_loop(
        prompt: Any, _: str, extras: Mapping[str, Any], *__: int, sampling_params: dict[str, Any], **options: Any
    ) -> Any:
        session = uuid.uuid4().hex

        async def generate(tokens: list[int], limit: int) -> Any:
            request = {"prompt_token_ids": [tokens], "session_ids": [session], "cache_salt": options.get("cache_salt")}
            sampling = sampling_params | {"max_tokens": limit}
            output = await client.generate(request | {"sampling_params": sampling}, model=generator.policy_model_name)
            return rlrun_reward.Turn(output["response_ids"][0], (output.get("response_logprobs") or [None])[0])

        player, is_trained = rlrun_reward.own_player(generator.tokenizer), options["training_phase"] == "train"
        try:
            episode, result = await player.play(prompt, extras["problem"], generate, is_trained=is_trained)
        finally:
            await client.finish_session(session)
        rlrun_skyrl_env.note_grade(extras, episode.transcript, result)
        return TrajectoryOutput(
            prompt_ids=episode.prompt,
            response_ids=episode.response,
            loss_mask=episode.mask,
            rollout_logprobs=episode.log_probs,
            reward=float(result.reward),
            stop_reason="length" if episode.finish == "length" else "stop",
            env_metrics={},
        )

    generator.agent_loop = agent_loop
