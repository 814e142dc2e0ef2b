"""What verl would refuse, or fail on after it has loaded the model."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rlrun.backends import mcore
from rlrun.backends.base import Facts
from rlrun.backends.mapping import next_fitting_prompts
from rlrun.backends.verl import layout, native
from rlrun.backends.verl.settings import ACTOR, ROLLOUT
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, warning

MAX_VLLM_LORA_RANK = 512
USUAL_MEMORY_FRACTION = 0.5
GIB = 2**30
_SPLITS = ("model.parallel.tensor", "model.parallel.pipeline", "model.parallel.expert")
_PARTNERS = (
    *("multi_turn.tool_config_path", "multi_turn.function_tool_path", "multi_turn.interaction_config_path"),
    *("agent.default_agent_loop", "agent.agent_loop_config_path"),
)
"""The keys that give the model something to take turns with."""


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    if not run.env.is_portable:
        yield from _data(run)
    yield from _lengths(run)
    yield from _training(run, facts)
    yield from _lora(run)
    yield from _turns(run)
    yield from _asynchrony(run)
    if run.hardware.device != "cuda":
        message = f"verl needs CUDA GPUs, and hardware={run.hardware.name} has none. Try hardware=1x8h100."
        yield error("needs-cuda", message, "hardware.gpus_per_node")
    elif run.training_gpus > 0:
        yield from _placement(run)
        yield from _megatron_splits(run) if layout.on_megatron(run) else _fsdp_splits(run)
        yield from _batches(run)
        yield from _memory(run)


def _data(run: Run) -> Iterator[Finding]:
    suffixes = (".parquet",) if layout.is_legacy(run) else (".parquet", ".json", ".jsonl")
    for key in ("env.train_data", "env.eval_data"):
        if (path := run.value(key)) and "/" in path and not path.endswith(suffixes):
            message = f"{key} is {path}, but verl {run.backend.version} reads only {', '.join(suffixes)} files."
            yield warning("data-format", f"{message} Convert it to Parquet.", key)


def _lengths(run: Run) -> Iterator[Finding]:
    rollout, limits = run.rollout, layout.lengths(run)
    keys = ("rollout.max_prompt_tokens", "rollout.max_response_tokens", "rollout.max_total_tokens")
    if limits is None:
        prompt, response = rollout.max_prompt_tokens or 1024, rollout.max_response_tokens or 4096
        message = (
            "verl needs one limit for prompts and another for responses, and these do not follow from the run's. "
            f"Add {keys[0]}={prompt} {keys[1]}={response}{f' {keys[2]}=null' if rollout.max_total_tokens else ''}."
        )
        yield error("no-length-limit", message, *keys)
    elif run.optim.micro_batch_tokens and run.optim.micro_batch_tokens < layout.least_token_budget(run):
        message = (
            f"A sample may have {limits.total} tokens, which do not fit in optim.micro_batch_tokens="
            f"{run.optim.micro_batch_tokens}; verl would fail when a long one turns up. "
            f"Try optim.micro_batch_tokens={layout.least_token_budget(run)}."
        )
        yield error("budget-too-small", message, "optim.micro_batch_tokens", *keys[:2])
    context = run.model.architecture and run.model.architecture.context_tokens
    if limits and context and limits.total > context:
        prompt = min(limits.prompt, context // 2)
        message = (
            f"A sample may have {limits.total} tokens, but the model was made for {context}, where the engine stops "
            f"or refuses to start. Try {keys[0]}={prompt} {keys[1]}={(context - prompt) // rollout.max_turns}."
        )
        yield warning("longer-than-context", message, *keys[:2])
    name = f"{ROLLOUT}.max_num_batched_tokens"
    room, is_chunked = run.own_native.get(name), run.own_native.get(f"{ROLLOUT}.enable_chunked_prefill", True)
    if layout.is_legacy(run) and limits and is_chunked and isinstance(room, int) and room < limits.total:
        message = (
            f"verl {layout.LEGACY} refuses to batch {room} tokens in vLLM, as a sample may have {limits.total}. "
            f"Try native.verl.{name}={limits.total}."
        )
        yield error("budget-too-small", message, f"native.verl.{name}", *keys[:2])


def _training(run: Run, facts: Facts) -> Iterator[Finding]:
    algorithm, optim, limits = run.algorithm, run.optim, layout.lengths(run)
    if optim.schedule == "linear" and not layout.on_megatron(run) and not layout.is_legacy(run):
        message = "verl's FSDP engine has no linear schedule. Use optim.schedule=cosine, or backend.engine=megatron."
        yield error("unsupported", message, "optim.schedule", "backend.engine")
    if layout.on_megatron(run) and optim.warmup_steps >= facts.steps > 0:
        message = (
            f"optim.warmup_steps={optim.warmup_steps} must be less than the run's {facts.steps} steps, or Megatron's "
            f"scheduler fails at start-up. Try optim.warmup_steps={facts.steps // 10}."
        )
        yield error("warmup-too-long", message, "optim.warmup_steps", "run.steps")
    divisor = algorithm.loss_divisor if algorithm.loss_aggregation == "constant" else None
    if layout.is_legacy(run) and limits and divisor not in (None, 1, limits.response):
        message = (
            f"verl {layout.LEGACY} divides a sample's loss by 1 or by the response limit, not by {divisor:g}. "
            f"Use algorithm.loss_divisor={limits.response}."
        )
        yield error("unsupported", message, "algorithm.loss_divisor")


def _lora(run: Run) -> Iterator[Finding]:
    rank, engine = run.model.lora.rank, layout.inference_engine(run)
    if engine == "vllm" and rank > MAX_VLLM_LORA_RANK:
        message = f"model.lora.rank={rank} is more than vLLM serves. Try model.lora.rank={MAX_VLLM_LORA_RANK}."
        yield error("bad-value", message, "model.lora.rank")
    elif engine == "sglang" and rank and layout.is_legacy(run):
        message = f"verl {layout.LEGACY} sends LoRA adapters to vLLM only. Use rollout.engine=vllm."
        yield error("unsupported", message, "model.lora.rank", "rollout.engine")


def _turns(run: Run) -> Iterator[Finding]:
    turns = run.rollout.max_turns
    if turns == 1:
        return
    if not run.backend.entrypoint and not any(f"{ROLLOUT}.{name}" in run.own_native for name in _PARTNERS):
        message = (
            f"rollout.max_turns={turns}, but nothing would answer the model's first turn. "
            f"Add native.verl.{ROLLOUT}.{_PARTNERS[0]}=/PATH/tools.yaml, or rollout.max_turns=1."
        )
        yield error("no-tools", message, "rollout.max_turns")
    if layout.is_legacy(run) and (run.rollout.engine != "sglang" or run.algorithm.baseline != "group_mean"):
        message = (
            f"verl {layout.LEGACY} takes several turns only with SGLang and the group's mean. "
            "Use rollout.engine=sglang algorithm.baseline=group_mean."
        )
        yield error("unsupported", message, "rollout.max_turns", "rollout.engine", "algorithm.baseline")


def _asynchrony(run: Run) -> Iterator[Finding]:
    rollout = run.rollout
    wanted = rollout.asynchronous or rollout.partial or rollout.separate_gpus
    off = [key for key in ("rollout.asynchronous", "rollout.partial") if not run.value(key)]
    if wanted and off and not layout.is_legacy(run):
        message = (
            "On verl, asynchronous and partial rollouts come together, and separate GPUs need both. "
            f"Add {' '.join(f'{key}=true' for key in off)}."
        )
        yield error("unsupported", message, "rollout.asynchronous", "rollout.partial", "rollout.separate_gpus")


def _placement(run: Run) -> Iterator[Finding]:
    hardware, separate = run.hardware, run.rollout.separate_gpus
    if hardware.nodes > 1 and separate % hardware.gpus_per_node:
        whole = max(separate // hardware.gpus_per_node, 1) * hardware.gpus_per_node
        message = (
            f"rollout.separate_gpus={separate} is not a number of whole nodes of {hardware.gpus_per_node}, as "
            f"verl's pools must be. Try rollout.separate_gpus={whole}."
        )
        yield error("layout-not-divisible", message, "rollout.separate_gpus", "hardware.gpus_per_node")
        return
    heads = run.model.architecture.attention_heads if run.model.architecture else 0
    # The training GPUs hold engines too, even where others are set apart.
    parts = {"training GPUs": run.training_gpus, "separate GPUs": separate, "attention heads": heads}
    yield from _divides(run, "rollout.engine_gpus", parts)
    for name in native.sizes_its_own_ray(run) if hardware.nodes > 1 or run.launcher.name == "ray" else ():
        key = f"native.verl.{name}"
        yield warning(
            "ray-already-sized", f"verl joins a cluster here, so ray.init would refuse {key}. Add ~{key}.", key
        )


def _fsdp_splits(run: Run) -> Iterator[Finding]:
    shape, context = run.model.architecture, run.model.parallel.context
    if split := [key for key in _SPLITS if run.value(key) > 1]:
        if not layout.is_legacy(run):
            message = f"verl's FSDP engine would ignore {' and '.join(split)}. Use backend.engine=megatron."
            yield error("unsupported", message, "backend.engine", *split)
        return
    parts = {"training GPUs": run.training_gpus}
    if shape:
        parts["attention heads"] = shape.attention_heads
        if context % shape.kv_heads:  # Otherwise the key and value heads are repeated.
            parts["key and value heads"] = shape.kv_heads
    yield from _divides(run, "model.parallel.context", parts)


def _megatron_splits(run: Run) -> Iterator[Finding]:
    shape, parallel, gpus = run.model.architecture, run.model.parallel, run.training_gpus
    if mcore.data_parallel(run) is None:
        tensor = math.gcd(parallel.tensor, gpus)
        message = (
            f"Tensor {parallel.tensor} x pipeline {parallel.pipeline} x context {parallel.context} = "
            f"{parallel.gpus_per_replica} GPUs a replica does not divide the {gpus} that train. "
            f"Try model.parallel.tensor={tensor} model.parallel.pipeline=1 model.parallel.context=1."
        )
        yield error("layout-not-divisible", message, *_SPLITS[:2], "model.parallel.context")
        return
    expert_tensor = run.own_native.get(f"{ACTOR}.megatron.expert_tensor_parallel_size")
    expert_tensor = expert_tensor if isinstance(expert_tensor, int) and expert_tensor else parallel.tensor
    expert_parts = {"tensor-parallel groups of a stage": gpus // (expert_tensor * parallel.pipeline)}
    if shape:
        yield from mcore.check_tensor_split(run, shape, "model.parallel.tensor")
        if not any("pipeline_stage" in name or "pipeline_model_parallel_layout" in name for name in run.own_native):
            yield from _divides(run, "model.parallel.pipeline", {"layers": shape.layers})
        expert_parts["feed-forward networks of a layer"] = shape.experts or 1
    yield from _divides(run, "model.parallel.expert", expert_parts)


def _divides(run: Run, key: str, parts: dict[str, int]) -> Iterator[Finding]:
    size = run.value(key)
    if uneven := [f"the {name} ({number})" for name, number in parts.items() if number % size]:
        message = f"{key}={size} must divide {' and '.join(uneven)}. Try {key}={math.gcd(size, *parts.values())}."
        yield error("layout-not-divisible", message, key)


def _batches(run: Run) -> Iterator[Finding]:
    algorithm, replicas, micro = run.algorithm, mcore.data_parallel(run), run.optim.micro_batch_size
    if replicas is None or algorithm.samples_per_step % algorithm.minibatches:
        return
    update_unit = replicas * (micro or 1)
    # verl checks a whole step against all GPUs, also where several share each sample.
    step_unit = run.training_gpus if layout.is_legacy(run) or (micro and not layout.on_megatron(run)) else 1
    if algorithm.prompts_per_step % algorithm.minibatches:
        problem = (
            f"verl counts a mini-batch in prompts, and {algorithm.prompts_per_step} cannot be cut into "
            f"{algorithm.minibatches} equal ones."
        )
    elif algorithm.samples_per_update % update_unit:
        problem = (
            f"An update's {algorithm.samples_per_update} samples cannot be split over {replicas} data-parallel "
            f"replicas{f' in micro-batches of {micro}' if micro else ''}."
        )
    elif algorithm.samples_per_step % step_unit:
        problem = f"verl refuses a step of {algorithm.samples_per_step} samples, which {step_unit} GPUs do not divide."
    else:
        return
    prompts = next_fitting_prompts(run, math.lcm(update_unit, step_unit), algorithm.minibatches)
    keys = ("algorithm.prompts_per_step", "algorithm.group_size", "algorithm.minibatches")
    yield error("batch-not-divisible", f"{problem} Try algorithm.prompts_per_step={prompts}.", *keys)


def _memory(run: Run) -> Iterator[Finding]:
    """Lower bounds: 2 bytes a weight in an engine; in training, 16 with its gradient and Adam's state, all sharded."""
    shape, capacity = run.model.architecture, run.hardware.gpu_memory_gib
    if not (shape and shape.parameters and capacity):
        return
    weights = 2 * shape.parameters / GIB
    room = capacity * (run.rollout.engine_memory_fraction or USUAL_MEMORY_FRACTION)
    if weights / run.rollout.engine_gpus > room:
        message = (
            f"The weights alone take {weights / run.rollout.engine_gpus:.0f} GiB on each of an engine's GPUs, where "
            f"it may use {room:g}. Try rollout.engine_gpus={2 ** math.ceil(math.log2(weights / room))}."
        )
        yield warning("memory", message, "rollout.engine_gpus", "rollout.engine_memory_fraction")
    training = (weights if run.model.lora.rank else 8 * weights) / run.training_gpus
    if training > 0.9 * capacity:
        fix = "Use more GPUs." if run.model.lora.rank else "Use more GPUs, or model.lora.rank=32."
        message = (
            f"An update needs at least {training:.0f} GiB a GPU before activations, of {capacity:g} "
            f"(calculated, not measured). {fix}"
        )
        yield warning("memory", message, "hardware.nodes", "model.lora.rank")
