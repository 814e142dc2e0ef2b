"""Stands in for a checkout's `megatron` where there is none, as in CI: the calls made to an agent, at d98e8a64.

Tests copy it into a checkout as megatron.py. It is every module that rlrun hooks into.
"""

import asyncio
import functools
import importlib
import sys
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import yaml
from pydantic import BaseModel

MODULES = """
    training rl rl.agent rl.agent.registry rl.agent.reward_only_agent rl.inference rl.inference.megatron rl.rl_utils
    training.checkpointing training.training core.datasets.utils core.dist_checkpointing
    core.inference.engines.dynamic_engine core.models.gpt.gpt_model
    core.inference.text_generation_server.dynamic_text_gen_server core.models.common.language_module.language_module
"""
for name in MODULES.split():
    sys.modules[f"megatron.{name}"] = sys.modules[__name__]
__path__ = []
rl = rl_utils = sys.modules[__name__]

AGENT_REGISTRY = {}


def unused(*_, **__):
    raise NotImplementedError("Only real training comes here.")


class Unused:
    __init__ = launch = load_state_dict = start_listening_to_data_parallel_coordinator = unused


class GPTModel(SimpleNamespace):
    pass


MegatronLocal = DynamicInferenceEngine = LanguageModule = Unused
load = _maybe_setup_gpt_to_hybrid_load = compile_helpers = start_text_gen_server = unused
prepare_trajectories = train_step = unused


def get_ltor_masks_and_position_ids(tokens, pad_token, *, pad_mask_loss):
    return [not (pad_mask_loss and token == pad_token) for token in tokens]


def calculate_grpo_loss(current_logprobs, ref_logprobs):
    difference = ref_logprobs - current_logprobs
    return difference.exp() - difference - 1


ARGS = SimpleNamespace(rl_skip_bos_token=False, rope_scaling_factor=32.0, grpo_iterations=1)


def get_args():
    return ARGS


def get_tokenizer():
    """A token is a word."""
    return SimpleNamespace(tokenize=str.split, bos=None, eod=0, _tokenizer=None)


def AsyncOpenAI(create):  # noqa: N802
    return SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=create)))


def update_inference_logprobs_group_stats(old_logprobs, inference_logprobs, mask):
    pass


def prepare_data_for_update(*logprobs_and_mask):
    update_inference_logprobs_group_stats(*logprobs_and_mask)


class GenericGenerationArgs(BaseModel, frozen=True):
    temperature: float | None = None
    top_p: float | None = None

    def add(self, other):
        return self.model_copy(update=other.model_dump(exclude_unset=True))


class LLMChatMessage(BaseModel):
    role: str
    content: str


class Request(BaseModel, extra="allow"):
    generation_args: GenericGenerationArgs


class TokenRollout(BaseModel, extra="allow"):
    trajectory: list[list[int]]
    generation_mask: list[list[bool]]
    reward: float
    problem_id: str | None


class RewardOnlyEvaluationResponse(BaseModel):
    env_id: str
    results: list

    def metrics(self):
        return {"reward": [result.reward for result in self.results]}


class RewardOnlyAgent(BaseModel, extra="allow"):
    async def get_trajectory_reward(self, responses, conversation, golden):
        raise NotImplementedError

    async def evaluation(self, prompt, golden, request):
        raise NotImplementedError

    async def prepare_group_rollout(self, request):
        prompt, golden = await self.get_prompt(validation=False)
        return SimpleNamespace(
            run_episode=functools.partial(self._run_episode, request, prompt),
            build_rollout=functools.partial(self._rollout_from_episode, request, golden=golden),
        )

    async def _run_episode(self, request, prompt):
        return SimpleNamespace(responses=[await self._generate(request, prompt)])

    async def _generate(self, request, prompt):
        asked = SimpleNamespace(prompt=prompt, generation_args=request.generation_args)
        return await self.get_rollout_response(request, asked)

    async def get_rollout_response(self, request, inference_request):
        return await request.inference_interface.base_generate(inference_request)

    async def _rollout_from_episode(self, request, episode, golden):
        (turn,) = episode.responses
        return TokenRollout(
            reward=await self.get_trajectory_reward([turn], [], golden),
            trajectory=[turn.token_ids],
            generation_mask=[[at >= turn.prompt_length for at in range(len(turn.token_ids))]],
            problem_id=golden.get("problem_id"),
        )

    async def _evaluation(self, prompt, golden, request):
        generated = await self._generate(request, prompt)
        reward = await self.get_reward(generated.response.content, golden, generated.finish_reason)
        return RewardOnlyEvaluationResponse(results=[SimpleNamespace(reward=reward)], env_id=self.env_id)

    async def run_evaluation(self, request):
        prompts = await self.evaluation_prompts(num_prompts=request.num_prompts, validation=True)
        responses = await asyncio.gather(*(self.evaluation(prompt, golden, request) for prompt, golden in prompts))
        results = [result for response in responses for result in response.results]
        return type(responses[0])(results=results, env_id=self.env_id)


def get_agent(path):
    (entry,) = yaml.safe_load(Path(path).read_text())
    assert entry["weight"] > 0
    module, name = AGENT_REGISTRY[entry["agent_type"]].split(":")
    return getattr(importlib.import_module(module), name)(**entry["agent_args"])


def evaluate_and_print_results_rl(args, request, writer, iteration, write_to_tensorboard=True):
    response = asyncio.run(get_agent(args.langrl_env_config).run_evaluation(request))
    for name, values in response.metrics().items() if write_to_tensorboard else ():
        writer.add_scalar(f"{response.env_id}_eval_mean_{name}", fmean(values), iteration)


def get_environment_rollouts(agent, request):
    async def one(group):
        return await group.build_rollout(await group.run_episode())

    async def one_group():
        group = await agent.prepare_group_rollout(request)
        return await asyncio.gather(*(one(group) for _ in range(request.rollouts_per_group)))

    async def all_groups():
        return await asyncio.gather(*(one_group() for _ in range(request.num_groups)))

    return asyncio.run(all_groups()), {}
