"""What Megatron-RL would refuse, or fail on later."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rlrun.backends import mcore
from rlrun.backends.base import Facts
from rlrun.backends.mapping import nested_flags, next_fitting_prompts, taken_native_keys
from rlrun.backends.megatron import flags, support
from rlrun.config.keys import DEFAULTS
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, note, warning

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "nemotron_h")
GIB = 2**30
PRESET_EVAL_PROMPTS = 32


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from _native_keys(run, facts)
    yield from _portable_env(run) if run.env.is_portable else _own_agents(run)
    yield from _inputs(run)
    yield from mcore.check_model(run, FAMILIES, "Megatron-RL")
    yield from _engine(run)
    yield from _batch(run)
    yield from _lengths(run)
    yield from _training(run, facts)
    yield from _memory(run)


def _native_keys(run: Run, facts: Facts) -> Iterator[Finding]:
    taken = [*taken_native_keys(run, flags.run_flags(run, facts.steps, Path()), flags.RIVALS), *nested_flags(run)]
    yield from taken
    for name in run.own_native:
        key, dashed = f"native.megatron.{name}", name.lstrip("-").replace("_", "-")
        if name != dashed and not any(key in finding.keys for finding in taken):
            yield error("unknown-key", f"{key} is not how Megatron spells flags. Write native.megatron.{dashed}.", key)
    if run.model.recompute and run.own_native.get("cuda-graph-impl") == "local":
        fix = "Add ~native.megatron.cuda-graph-impl ~native.megatron.rl-persist-cuda-graphs."
        message = f"Megatron refuses model.recompute=true with local CUDA graphs. {fix}"
        yield error("recompute-with-cuda-graphs", message, "model.recompute", "native.megatron.cuda-graph-impl")
    if run.optim.offload and run.own_native.get("async-save"):
        message = (
            "With optim.offload=true, an asynchronous save can read the optimiser's state while the next update "
            "changes it. Add ~native.megatron.async-save."
        )
        yield warning("async-save-with-offload", message, "optim.offload", "native.megatron.async-save")


def _portable_env(run: Run) -> Iterator[Finding]:
    key = f"native.megatron.{flags.EVAL_PROMPTS}"
    if run.own_native.get(flags.EVAL_PROMPTS, PRESET_EVAL_PROMPTS) not in (PRESET_EVAL_PROMPTS, False):
        message = (
            f"With env.reward set, every held-out row is evaluated, so {key} has no effect. "
            "Choose the rows with env.eval_data or env.held_out."
        )
        yield warning("no-effect", message, key, "env.reward")


def _own_agents(run: Run) -> Iterator[Finding]:
    key = f"native.megatron.{flags.ENV_CONFIG}"
    data = [part for part in ("env.train_data", "env.eval_data") if run.value(part)]
    if data or flags.ENV_CONFIG not in run.own_native:
        message = (
            f"Without env.reward, Megatron-RL takes its data and reward from its own agents, and env={run.env.name} "
            "is not just one of those. Add env.reward=FILE.py:FUNCTION for your own data; or use env=dapo, "
            f"env=gsm8k, or env=native {key}=FILE"
        )
        message += f", with {' '.join(f'{part}=null' for part in data)}." if data else "."
        yield error("env-not-portable", message, "env.train_data", "env.reward", key)
    for name in (*support.OVERLONG_KEYS, *support.EVALUATION_KEYS):
        if run.value(name) != DEFAULTS[name]:
            message = (
                f"Megatron's own agents cannot apply {name}={run.value(name)}. Use {name}={DEFAULTS[name]}, "
                "or let rlrun's agent grade: env.reward=math, or env.reward=FILE.py:FUNCTION."
            )
            yield error("unsupported", message, name)


def _inputs(run: Run) -> Iterator[Finding]:
    if run.hardware.device != "cuda":
        message = f"Megatron needs CUDA GPUs, and hardware={run.hardware.name} has none. Try hardware=2x8h100."
        yield error("needs-cuda", message, "hardware.gpus_per_node")
    if run.run.seed == 0:
        yield error("bad-value", "run.seed is 0, but Megatron needs a positive seed. Try run.seed=1.", "run.seed")


def _engine(run: Run) -> Iterator[Finding]:
    shape, parallel, key = run.model.architecture, run.model.parallel, "rollout.engine_gpus"
    if run.rollout.engine_gpus == parallel.tensor or not (shape and mcore.data_parallel(run)):
        return
    if run.training_gpus % (run.rollout.engine_gpus * parallel.pipeline):
        message = (
            f"{key}={run.rollout.engine_gpus} x pipeline {parallel.pipeline} does not divide the run's "
            f"{run.training_gpus} GPUs. Try {key}={parallel.tensor}."
        )
        yield error("layout-not-divisible", message, key)
    else:
        yield from mcore.check_tensor_split(run, shape, key)


def _batch(run: Run) -> Iterator[Finding]:
    algorithm, replicas = run.algorithm, mcore.data_parallel(run)
    micro = flags.micro_batch_size(run)
    if (
        replicas
        and algorithm.samples_per_step % algorithm.minibatches == 0
        and algorithm.samples_per_update % (replicas * micro)
    ):
        prompts = next_fitting_prompts(run, replicas * micro)
        message = (
            f"An update's {algorithm.samples_per_update} samples cannot be split over {replicas} data-parallel "
            f"replicas in micro-batches of {micro}. Try algorithm.prompts_per_step={prompts}."
        )
        yield error(
            "batch-not-divisible",
            message,
            "algorithm.prompts_per_step",
            "algorithm.group_size",
            "optim.micro_batch_size",
        )


def _lengths(run: Run) -> Iterator[Finding]:
    rollout, parallel, length = run.rollout, run.model.parallel, flags.sequence_length(run)
    if length is None:
        message = "Megatron needs one limit for a prompt and its response. Add rollout.max_total_tokens=8192."
        yield error("no-length-limit", message, "rollout.max_total_tokens")
        return
    parts = [key for key in ("rollout.max_prompt_tokens", "rollout.max_response_tokens") if run.value(key)]
    if parts and rollout.max_total_tokens:
        fix = " ".join(f"{key}=null" for key in parts)
        message = (
            f"Megatron limits only a prompt and its response together, and would ignore {' and '.join(parts)}. "
            f"Use {fix}."
        )
        yield error("unsupported", message, *parts)
    unit = (parallel.tensor if run.own_native.get("sequence-parallel") else 1) * (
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
    packed = run.own_native.get("rl-use-sequence-packing")
    if run.algorithm.loss_aggregation == "sequence_mean" and (packed or flags.micro_batch_size(run) > 1):
        message = (
            "Megatron averages over a micro-batch's tokens, which is sequence_mean only for one unpacked sample. "
            "Use optim.micro_batch_size=1 without packing, or algorithm.loss_aggregation=token_mean."
        )
        yield error("unsupported", message, "algorithm.loss_aggregation", "optim.micro_batch_size")


def _memory(run: Run) -> Iterator[Finding]:
    """Bytes a weight: 2 in bf16, 4 for its gradient, and 12 for Adam's fp32 copy and moments."""
    shape, parallel, capacity = run.model.architecture, run.model.parallel, run.hardware.gpu_memory_gib
    replicas = mcore.data_parallel(run)
    if not (shape and shape.parameters and capacity and replicas):
        return
    per_gpu = shape.parameters / (parallel.tensor * parallel.pipeline) / GIB
    shards = replicas * parallel.context if run.own_native.get("use-distributed-optimizer") else 1
    in_experts = 3 * shape.layers * shape.hidden_size * (shape.experts or 0) * (shape.expert_ffn_hidden_size or 0)
    held = 1 - in_experts / shape.parameters * (1 - 1 / parallel.expert)
    weights, optimizer = 6 * per_gpu * held, 12 * per_gpu * (1 / shards if shards > 1 else held)
    resident = weights if run.optim.offload else weights + optimizer
    if resident > 0.9 * capacity:
        if weights > 0.9 * capacity:
            fix = "Split the model further with model.parallel.tensor, .pipeline or .expert."
        else:
            fix = "Use more GPUs, or optim.offload=true model.recompute=true."
        message = (
            f"Training needs about {resident:.0f} GiB a GPU before activations, of {capacity:g} "
            f"(calculated, not measured). {fix}"
        )
        yield warning("memory", message, "optim.offload", "hardware.nodes")
    elif run.optim.offload:
        savings = "Optimiser offload and recomputation are on" if run.model.recompute else "Optimiser offload is on"
        message = (
            f"{savings}. Otherwise training needs about {weights + optimizer:.0f} GiB a GPU before activations, of "
            f"{capacity:g}. With offload it needs {weights:.0f}, and over "
            f"{optimizer * run.hardware.gpus_per_node:.0f} GiB "
            "of host memory a node for Adam alone. The fit is calculated, not measured."
        )
        yield note("offload", message, "optim.offload", "model.recompute")
