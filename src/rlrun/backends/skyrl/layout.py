"""Whether the GPUs, the model and the batch divide as SkyRL needs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rlrun.backends import mcore
from rlrun.backends.mapping import micro_batch_size, next_fitting_prompts
from rlrun.backends.skyrl import sizes
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, error


def check(run: Run) -> Iterator[Finding]:
    yield from _gpus(run)
    yield from _model_shape(run)
    yield from _batch(run)


def _gpus(run: Run) -> Iterator[Finding]:
    rollout, parallel, hardware, gpus = run.rollout, run.model.parallel, run.hardware, run.training_gpus
    if math.prod(sizes.placement(run)) != gpus:
        whole_nodes = rollout.separate_gpus + gpus % hardware.gpus_per_node
        message = (
            f"rollout.separate_gpus={rollout.separate_gpus} leaves {gpus} GPUs to train, but SkyRL trains on whole "
            f"nodes of {hardware.gpus_per_node} or inside one. Try rollout.separate_gpus={whole_nodes}."
        )
        yield error("layout-not-divisible", message, "rollout.separate_gpus", "hardware.gpus_per_node")
    generating = run.generating_gpus
    if generating % rollout.engine_gpus:
        message = (
            f"{count(generating, 'generating GPU')} cannot be split into engines of {rollout.engine_gpus}. "
            f"Try rollout.engine_gpus={math.gcd(generating, rollout.engine_gpus)}."
        )
        yield error("layout-not-divisible", message, "rollout.engine_gpus", "rollout.separate_gpus")
    # Megatron lays the experts out over the same GPUs as the other layers, with their own third factor.
    for third in ("context", "expert"):
        factors = {name: getattr(parallel, name) for name in ("tensor", "pipeline", third)}
        if gpus % math.prod(factors.values()):
            left, fixes = gpus, []
            for name, size in factors.items():
                fitting = math.gcd(left, size)
                left //= fitting
                fixes += [f"model.parallel.{name}={fitting}"] if fitting != size else []
            product = " x ".join(f"{name} {size}" for name, size in factors.items())
            message = f"{product.capitalize()} does not divide {count(gpus, 'training GPU')}. Try {' '.join(fixes)}."
            yield error("layout-not-divisible", message, *(f"model.parallel.{name}" for name in factors))
            break


def _model_shape(run: Run) -> Iterator[Finding]:
    shape, is_megatron = run.model.architecture, run.training_engine == "megatron"
    if shape is None:
        return
    heads = f"the model's {shape.attention_heads} query and {shape.kv_heads} key-value heads"
    for key in ("rollout.engine_gpus", "model.parallel.tensor" if is_megatron else "model.parallel.context"):
        size = run.value(key)
        # Key-value heads are either split or copied: see apply_monkey_patch in ulysses/monkey_patch.py.
        if shape.attention_heads % size or (shape.kv_heads % size and size % shape.kv_heads):
            message = f"{key}={size} cannot split {heads}. Try {key}={math.gcd(size, shape.kv_heads)}."
            yield error("layout-not-divisible", message, key)
    experts, shares = shape.experts or 1, run.model.parallel.expert
    if is_megatron and experts % shares:
        message = (
            f"model.parallel.expert={shares} does not divide the model's {shape.experts or 0} experts. "
            f"Try model.parallel.expert={math.gcd(experts, shares)}."
        )
        yield error("layout-not-divisible", message, "model.parallel.expert")
    stages = run.model.parallel.pipeline
    if is_megatron and shape.layers % stages and not mcore.has_own_stages(run):
        message = (
            f"model.parallel.pipeline={stages} does not divide the model's {shape.layers} layers. "
            f"Try model.parallel.pipeline={math.gcd(shape.layers, stages)}."
        )
        yield error("layout-not-divisible", message, "model.parallel.pipeline")


def _batch(run: Run) -> Iterator[Finding]:
    algorithm, replicas, micro = run.algorithm, mcore.data_parallel(run), micro_batch_size(run)
    if replicas is None or algorithm.samples_per_step % algorithm.minibatches:
        return  # Another rule reports each of these.
    prompts, spare_prompts = divmod(algorithm.prompts_per_step, algorithm.minibatches)
    fix = f"Try algorithm.prompts_per_step={next_fitting_prompts(run, replicas * micro, algorithm.minibatches)}."
    if spare_prompts:
        message = (
            f"SkyRL keeps a prompt's samples together, and {count(algorithm.prompts_per_step, 'prompt')} cannot be "
            f"cut into {algorithm.minibatches} equal mini-batches. {fix}"
        )
        yield error("batch-not-divisible", message, "algorithm.prompts_per_step", "algorithm.minibatches")
    elif algorithm.samples_per_update % (replicas * micro):
        message = (
            f"A mini-batch of {count(prompts, 'prompt')} x {algorithm.group_size} samples = "
            f"{algorithm.samples_per_update} cannot be split over {count(replicas, 'data-parallel replica')} in "
            f"micro-batches of {micro}. SkyRL would refuse it, or crash after the first rollout. {fix}"
        )
        involved = ("algorithm.prompts_per_step", "algorithm.group_size", "optim.micro_batch_size")
        yield error("batch-not-divisible", message, *involved)
