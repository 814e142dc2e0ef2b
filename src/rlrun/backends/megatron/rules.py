"""What Megatron-RL would refuse, or fail on later."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rlrun.backends import mcore
from rlrun.backends.base import Facts
from rlrun.backends.checks import OVERLONG_KEYS, beyond_own_graders, needs_cuda
from rlrun.backends.mapping import next_fitting_prompts
from rlrun.backends.mcore.layout import EXPERT_TENSOR
from rlrun.backends.megatron import cache, combinations, flags, native, support
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, note, warning
from rlrun.memory.usage import native_count

TITLE = "Megatron-RL"
FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "nemotron_h")
PRESET_EVAL_PROMPTS = 32
TRAINING_AGENTS = {"examples/rl/environment_configs/math.yaml": 2}
"""Megatron's own env files that mix several agents. `--deep` counts those of any other."""

_ENGINE_STAGES = "rl-inference-pipeline-model-parallel-size"
_ENGINE_EXPERTS = "rl-inference-expert-model-parallel-size"
_ENGINE_EXPERT_TENSOR = "rl-inference-expert-tensor-model-parallel-size"


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    owners = native.owners_of(run, facts.steps)
    yield from native.check(owners, facts.installed)
    yield from combinations.check(run, owners.settings)
    yield from _portable_env(run) if run.env.is_portable else _own_agents(run)
    yield from _inputs(run)
    yield from mcore.check_model(run, FAMILIES, TITLE, has_rope_factor=True)
    yield from _engine(run)
    yield from _batch(run)
    yield from _lengths(run)
    yield from _training(run, facts)
    if buffer := flags.engine_cache(run):
        yield from cache.check(run, buffer)


def _portable_env(run: Run) -> Iterator[Finding]:
    key = f"native.megatron.{flags.EVAL_PROMPTS}"
    if run.native_args.get(flags.EVAL_PROMPTS, PRESET_EVAL_PROMPTS) not in (PRESET_EVAL_PROMPTS, False):
        message = (
            f"With env.reward set, every held-out row is evaluated, so {key} has no effect. "
            f"env.eval_data or env.held_out chooses the rows. Use {key}=false."
        )
        yield warning("no-effect", message, key, "env.reward")


def _own_agents(run: Run) -> Iterator[Finding]:
    key = f"native.megatron.{flags.ENV_CONFIG}"
    data = [part for part in ("env.train_data", "env.eval_data") if run.value(part)]
    if data or flags.ENV_CONFIG not in run.native_args:
        message = (
            f"Without env.reward, Megatron-RL takes its data and reward from its own agents, and env={run.env.name} "
            "is not just one of those. Add env.reward=FILE.py:FUNCTION for your own data; or use env=dapo, "
            f"env=gsm8k, or env=native {key}=FILE"
        )
        message += f", with {' '.join(f'{part}=null' for part in data)}." if data else "."
        yield error("env-not-portable", message, "env.train_data", "env.reward", key)
    yield from beyond_own_graders(run, (*OVERLONG_KEYS, *support.EVALUATION_KEYS), "Megatron's own agents")
    # WeightedMultiTask._quantized_counts
    agents = TRAINING_AGENTS.get(str(run.native_args.get(flags.ENV_CONFIG)), 1)
    if run.algorithm.prompts_per_step < agents:
        message = (
            f"Each of the {agents} agents of {key} needs a prompt in every rollout. "
            f"Try algorithm.prompts_per_step={agents}."
        )
        yield error("too-few-prompts", message, "algorithm.prompts_per_step", key)


def _inputs(run: Run) -> Iterator[Finding]:
    yield from needs_cuda(run, TITLE, "2x8h100")
    if run.run.seed == 0:
        yield error("bad-value", "run.seed is 0, but Megatron needs a positive seed. Try run.seed=1.", "run.seed")


def _engine(run: Run) -> Iterator[Finding]:
    """The layout that generates. Its sizes are the training ones unless given: see build_inference_pg_collection."""
    shape, parallel, key = run.model.architecture, run.model.parallel, "rollout.engine_gpus"
    if not (shape and mcore.data_parallel(run)):
        return
    tensor = flags.engine_tensor(run) or parallel.tensor
    stages = native_count(run, _ENGINE_STAGES) or parallel.pipeline
    experts = _engine_experts(run)
    expert_tensor = native_count(run, _ENGINE_EXPERT_TENSOR) or native_count(run, EXPERT_TENSOR) or parallel.tensor
    names = (_ENGINE_STAGES, _ENGINE_EXPERTS, _ENGINE_EXPERT_TENSOR)
    given = [native.key_of(name) for name in names if native_count(run, name)]
    gpus, uneven = run.training_gpus, stages != parallel.pipeline and shape.layers % stages
    if given and (uneven or (shape.experts or 1) % experts or gpus % (expert_tensor * experts * stages)):
        message = (
            f"For generation, expert tensor {expert_tensor} x expert {experts} x pipeline {stages} must divide the "
            f"run's {gpus} GPUs, and suit the model's {shape.layers} layers and {shape.experts or 'no'} experts. "
            f"Use {' '.join(f'{name}=false' for name in given)}."
        )
        yield error("layout-not-divisible", message, *given)
    elif gpus % (tensor * stages):
        fix = f"{key}={math.gcd(parallel.tensor, gpus // stages)}"
        fix = fix if stages == parallel.pipeline else f"{fix} {native.key_of(_ENGINE_STAGES)}=false"
        message = f"An engine of {tensor} GPUs x pipeline {stages} does not divide the run's {gpus} GPUs. Try {fix}."
        yield error("layout-not-divisible", message, key)
    elif tensor != parallel.tensor:
        yield from mcore.check_tensor_split(run, shape, key)


def _engine_experts(run: Run) -> int:
    return native_count(run, _ENGINE_EXPERTS) or run.model.parallel.expert


def _batch(run: Run) -> Iterator[Finding]:
    shape, experts = run.model.architecture, _engine_experts(run)
    prompts = run.algorithm.prompts_per_step
    # get_environment_rollouts in rl_utils.py
    prompts_unit = experts if shape and shape.experts and shape.experts % experts == 0 else 1
    if prompts % prompts_unit:
        fitting = next_fitting_prompts(run, mcore.data_parallel(run) or 1, experts)
        message = (
            f"A rollout's {prompts} prompts cannot be split over the {experts} expert-parallel GPUs that generate; "
            f"Megatron would fail at the first rollout. Try algorithm.prompts_per_step={fitting}."
        )
        yield error("batch-not-divisible", message, "algorithm.prompts_per_step", "model.parallel.expert")
    else:
        yield from mcore.check_batch(run, 1, prompts_unit)


def _lengths(run: Run) -> Iterator[Finding]:
    rollout, parallel, length = run.rollout, run.model.parallel, flags.sequence_length(run)
    parts = [key for key in ("rollout.max_prompt_tokens", "rollout.max_response_tokens") if run.value(key)]
    if length is None:
        fix = " ".join(["rollout.max_total_tokens=8192", *(f"{key}=null" for key in parts)])
        message = f"Megatron needs one limit for a prompt and its response. Add {fix}."
        yield error("no-length-limit", message, "rollout.max_total_tokens")
        return
    if parts and rollout.max_total_tokens:
        fix = " ".join(f"{key}=null" for key in parts)
        message = (
            f"Megatron limits only a prompt and its response together, and would ignore {' and '.join(parts)}. "
            f"Use {fix}."
        )
        yield error("unsupported", message, *parts)
    # _split_along_first_dim in tensor_parallel/mappings.py; the validator has only the context's part.
    unit = (parallel.tensor if run.native_args.get("sequence-parallel") else 1) * (
        2 * parallel.context if parallel.context > 1 else 1
    )
    if length % unit:
        key = flags.length_keys(run)[0]
        message = (
            f"A sequence of {length} tokens cannot be split {unit} ways for sequence and context parallelism; "
            f"Megatron would fail after the first rollout. Try {key}={run.value(key) + -length % unit}."
        )
        yield error("length-not-divisible", message, key, "model.parallel.tensor")


def _training(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from mcore.check_warmup(run, facts.steps)
    if run.algorithm.loss_aggregation == "sequence_mean" and run.native_args.get(flags.PACKING):
        message = (
            "Megatron averages over a micro-batch's tokens, which is sequence_mean only for one unpacked sample. "
            f"Use {native.key_of(flags.PACKING)}=false or algorithm.loss_aggregation=token_mean."
        )
        yield error("unsupported", message, "algorithm.loss_aggregation", native.key_of(flags.PACKING))
    if run.optim.offload:
        savings = "Optimiser offload and recomputation are on" if run.model.recompute else "Optimiser offload is on"
        message = f"{savings}. With the RL loop, that has run only on a CPU."
        yield note("offload", message, "optim.offload", "model.recompute")
