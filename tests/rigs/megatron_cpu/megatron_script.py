"""Puts the scripted responses in place of the engine's, in the order in which Megatron's pipeline asks for them."""

import itertools

import script
from patching import after


def _position(number, args):
    """Each replica takes one run of a step's samples, and gives a part of it to each mini-batch."""
    samples, share = (
        args.grpo_prompts_per_step * args.grpo_group_size,
        args.global_batch_size // args.data_parallel_size,
    )
    step, in_step = divmod(number, samples)
    replica, in_replica = divmod(in_step, samples // args.data_parallel_size)
    minibatch, in_share = divmod(in_replica, share)
    return step * samples + minibatch * args.global_batch_size + replica * share + in_share


@after("megatron.rl.agent.reward_only_agent")
def answer_from_the_script(module):
    from megatron.training import get_args, get_tokenizer

    respond, numbers = module.RewardOnlyAgent.get_rollout_response, itertools.count()

    async def respond_scripted(agent, request, inference_request):
        tokens = script.response(_position(next(numbers), get_args()))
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
