"""Whether the GPUs divide the model and the batch.

verl's `validate_config` checks a part of this, and none of it under a token budget.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from rlrun.backends import mcore
from rlrun.backends.mapping import next_fitting_prompts
from rlrun.backends.verl import layout, native
from rlrun.backends.verl.settings import ACTOR, MODEL, REF, ROLLOUT
from rlrun.config.schema import Run
from rlrun.findings import Finding, error


def check(run: Run) -> Iterator[Finding]:
    yield from _placement(run)
    yield from _megatron_splits(run) if layout.on_megatron(run) else _fsdp_splits(run)
    yield from _batches(run)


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
    # verl/workers/engine_workers.py, init_model. The training GPUs hold engines too, even where others are set apart.
    pools = {"training GPUs": run.training_gpus, "separate GPUs": separate}
    width = run.rollout.engine_gpus
    yield from _divides(run, "rollout.engine_gpus", pools | _heads(run, width))
    if not any(gpus % width for gpus in pools.values()):
        engines = {f"engines of {width} on the {name}": gpus // width for name, gpus in pools.items()}
        yield from _native_divides(run, f"{ROLLOUT}.data_parallel_size", engines)


def _heads(run: Run, size: int) -> dict[str, int]:
    """As in verl/models/transformers/monkey_patch.py, apply_monkey_patch, and in each of vLLM's attention layers."""
    shape = run.model.architecture
    if shape is None:
        return {}
    are_repeated = size % shape.kv_heads == 0 and shape.attention_heads % size == 0
    return {"attention heads": shape.attention_heads} | (
        {} if are_repeated else {"key and value heads": shape.kv_heads}
    )


def _fsdp_splits(run: Run) -> Iterator[Finding]:
    context, gpus = run.model.parallel.context, run.training_gpus
    if split := [key for key in layout.MEGATRON_SPLITS if run.value(key) > 1]:
        if not layout.is_legacy(run):
            message = f"verl's FSDP engine would ignore {' and '.join(split)}. Use backend.engine=megatron."
            yield error("unsupported", message, "backend.engine", *split)
        return
    yield from _divides(run, "model.parallel.context", {"training GPUs": gpus} | _heads(run, context))
    # verl/workers/engine/fsdp/utils.py, create_device_mesh.
    for name in (f"{role}.fsdp_config.fsdp_size" for role in (ACTOR, REF)):
        if native.count(run, name) < gpus:
            yield from _native_divides(run, name, {"training GPUs": gpus})
    # verl/workers/config/actor.py, FSDPActorConfig.validate, which looks only at the size's older name.
    if context > 1 and not run.native_args.get(packing := f"{MODEL}.use_remove_padding", True):
        message = f"GPUs share a sequence only once its padding is removed. Use {native.setting(packing, True)}."
        yield error("conflict", message, native.key(packing), "model.parallel.context")


def _megatron_splits(run: Run) -> Iterator[Finding]:
    shape, parallel, gpus = run.model.architecture, run.model.parallel, run.training_gpus
    if mcore.data_parallel(run) is None:
        tensor = math.gcd(parallel.tensor, gpus)
        message = (
            f"Tensor {parallel.tensor} x pipeline {parallel.pipeline} x context {parallel.context} = "
            f"{parallel.gpus_per_replica} GPUs a replica does not divide the {gpus} that train. "
            f"Try model.parallel.tensor={tensor} model.parallel.pipeline=1 model.parallel.context=1."
        )
        yield error("layout-not-divisible", message, *layout.MEGATRON_SPLITS[:2], "model.parallel.context")
        return
    # megatron/core/parallel_state.py, initialize_model_parallel.
    name, stage_gpus = f"{ACTOR}.megatron.expert_tensor_parallel_size", gpus // parallel.pipeline
    yield from _native_divides(run, name, {"GPUs of a stage": stage_gpus})
    expert_parts = {"tensor-parallel groups of a stage": stage_gpus // native.count(run, name, parallel.tensor)}
    chunks = f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size"
    if native.count(run, chunks) and parallel.pipeline == 1:
        message = f"{native.key(chunks)} interleaves stages, and there is only one. Use {native.removal(chunks)}."
        yield error("conflict", message, native.key(chunks), "model.parallel.pipeline")
    if shape:
        yield from mcore.check_tensor_split(run, shape, "model.parallel.tensor")
        if not mcore.has_own_stages(run):
            yield from _divides(run, "model.parallel.pipeline", {"layers": shape.layers})
            if parallel.pipeline > 1 and shape.layers % parallel.pipeline == 0:
                yield from _native_divides(run, chunks, {"layers of a stage": shape.layers // parallel.pipeline})
        expert_parts["feed-forward networks of a layer"] = shape.experts or 1
    yield from _divides(run, "model.parallel.expert", expert_parts)


def _divides(run: Run, key: str, parts: dict[str, int]) -> Iterator[Finding]:
    return _size_divides(key, run.value(key), parts)


def _native_divides(run: Run, name: str, parts: dict[str, int]) -> Iterator[Finding]:
    return _size_divides(native.key(name), native.count(run, name, 1), parts)


def _size_divides(key: str, size: int, parts: dict[str, int]) -> Iterator[Finding]:
    if uneven := [f"the {name} ({number})" for name, number in parts.items() if number % size]:
        message = f"{key}={size} must divide {' and '.join(uneven)}. Try {key}={math.gcd(size, *parts.values())}."
        yield error("layout-not-divisible", message, key)


def _batches(run: Run) -> Iterator[Finding]:
    algorithm, replicas, micro = run.algorithm, mcore.data_parallel(run), run.optim.micro_batch_size
    if replicas is None or algorithm.samples_per_step % algorithm.minibatches:
        return
    # verl/workers/engine_workers.py, train_mini_batch, and engine/utils.py, prepare_micro_batches.
    update_unit = replicas * (micro or 1)
    # verl checks a whole step against all GPUs, also where several share each sample.
    step_unit = run.training_gpus if layout.is_legacy(run) or (micro and not layout.on_megatron(run)) else 1
    if algorithm.prompts_per_step % algorithm.minibatches:  # verl would pad the batch, and make one more update.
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
