"""Has the stand-in for vLLM answer with the scripted responses. They finish in no useful order."""

import itertools
from types import SimpleNamespace

from patching import after


@after("verl.trainer.ppo.v1.trainer_base")
def number_the_prompts(module):
    numbers = itertools.count()
    module.uuid = SimpleNamespace(uuid4=lambda: f"{next(numbers):08d}")


@after("verl.experimental.agent_loop.single_turn_agent_loop")
def ask_for_the_script(module):
    run = module.SingleTurnAgentLoop.run

    async def run_scripted(loop, sampling_params, **sample):
        position = int(sample["uid"]) * loop.rollout_config.n + sample["session_id"]
        return await run(loop, sampling_params | {"regex": str(position)}, **sample)

    module.SingleTurnAgentLoop.run = run_scripted
