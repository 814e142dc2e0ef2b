"""Puts the scripted responses in place of the engine's, in the order in which Megatron's pipeline asks for them."""

import itertools

import script
from patching import after


@after("megatron.rl.agent.reward_only_agent")
def answer_from_the_script(module):
    from megatron.training import get_tokenizer

    respond, positions = module.RewardOnlyAgent.get_rollout_response, itertools.count()

    async def respond_scripted(agent, request, inference_request):
        tokens = script.response(next(positions))
        drawn = await respond(agent, request, inference_request)
        text = get_tokenizer().detokenize([token for token in tokens if token != script.END])
        scripted = {
            "response": drawn.response.model_copy(update={"content": text}),
            "token_ids": drawn.token_ids[: drawn.prompt_length] + tokens,
            "logprobs": [0.0] * len(tokens),
            "finish_reason": "stop" if script.END in tokens else "length",
        }
        return drawn.model_copy(update=scripted)

    module.RewardOnlyAgent.get_rollout_response = respond_scripted
