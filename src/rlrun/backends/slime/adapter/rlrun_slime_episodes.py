"""slime's `--custom-generate-function-path`, for an env with an interaction or tools."""

from __future__ import annotations

from typing import Any

import rlrun_reward
import rlrun_slime_reward
from slime.rollout.sglang_rollout import GenerateState
from slime.utils.http_utils import post


class _AbortedError(Exception):
    """slime has the groups that it needs, and waits for the other samples to end."""


async def generate(args: Any, sample: Any, sampling_params: dict[str, Any], evaluation: bool = False) -> Any:
    state, url = GenerateState(args), f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
    temperature = rlrun_reward.tag_of(sample.label).get("temperature", sampling_params["temperature"])
    headers = {"X-SMG-Routing-Key": sample.session_id} if sample.session_id else None

    async def take_turn(tokens: list[int], limit: int) -> Any:
        if state.aborted:
            raise _AbortedError
        sampling = sampling_params | {"temperature": temperature, "max_new_tokens": limit}
        request = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True}
        facts = (await post(url, request, headers=headers))["meta_info"]
        if facts["finish_reason"]["type"] == "abort":
            raise _AbortedError
        drawn = facts["output_token_logprobs"]
        return rlrun_reward.Turn([one[1] for one in drawn], [one[0] for one in drawn], facts)

    player, messages = rlrun_reward.own_player(state.tokenizer), sample.metadata["messages"]
    try:
        episode, result = await player.play(messages, sample.label, take_turn, is_trained=not evaluation)
    except _AbortedError:
        sample.status = sample.Status.ABORTED
        return sample
    sample.tokens = list(episode.prompt)
    for before, turn in episode.turns:  # This method also keeps the records that training needs under top-p.
        if before:
            sample.append_response_tokens(args, tokens=before, trainable=False)
        sample.append_response_tokens(args, tokens=turn.tokens, log_probs=turn.log_probs, meta_info=turn.native)
    sample.status = sample.Status.TRUNCATED if episode.finish == "length" else sample.Status.COMPLETED
    sample.response, sample.metadata = episode.reply, {**sample.metadata, "transcript": episode.transcript}
    sample.reward = rlrun_slime_reward.keep(sample, result)
    return sample
