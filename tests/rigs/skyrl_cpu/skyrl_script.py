"""Gives SkyRL's generator the scripted responses, in the order in which it lists its samples."""

import contextvars
import itertools

import script
from patching import after

_position = contextvars.ContextVar("position")


@after("skyrl.train.generators.skyrl_gym_generator")
def number_the_samples(module):
    loop, positions = module.SkyRLGymGenerator.agent_loop, itertools.count()

    async def play(position, *args, **kwargs):
        _position.set(position)
        return await loop(*args, **kwargs)

    module.SkyRLGymGenerator.agent_loop = lambda *args, **kwargs: play(next(positions), *args, **kwargs)


@after("skyrl.backends.skyrl_train.inference_servers.remote_inference_client")
def answer_from_the_script(module):
    async def generate(client, *_, **__):
        tokens = script.response(_position.get())
        return {
            "responses": [client.tokenizer.decode(tokens, skip_special_tokens=True)],
            "response_ids": [tokens],
            "stop_reasons": ["stop" if script.END in tokens else "length"],
            "response_logprobs": [[0.0] * len(tokens)],
        }

    module.RemoteInferenceClient.generate = generate
