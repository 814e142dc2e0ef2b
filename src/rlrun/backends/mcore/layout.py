"""Whether a model and its batch can be split over the GPUs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rlrun.backends.mapping import next_fitting_prompts
from rlrun.config.architecture import Architecture
from rlrun.config.schema import Run
from rlrun.findings import Finding, error
from rlrun.memory.usage import native_count

MAMBA_GROUPS = 8
UNEVEN_STAGES = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
COUNTED_AS_LAYERS = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")
LAYERS_A_CHUNK = "num-layers-per-virtual-pipeline-stage"
CHUNKS_A_STAGE = "num-virtual-stages-per-pipeline-rank"
STAGE_LAYOUT = "pipeline-model-parallel-layout"
EXPERT_TENSOR = "expert-tensor-parallel-size"


def data_parallel(run: Run) -> int | None:
    """The number of replicas, or None if the training GPUs do not make whole ones."""
    replicas, spare = divmod(run.training_gpus, run.model.parallel.gpus_per_replica)
    return None if spare or replicas < 1 else replicas


def has_own_stages(run: Run) -> bool:
    """Whether native keys size the pipeline's stages, in a framework that takes TransformerConfig's own fields."""
    return any("pipeline_stage" in name or "pipeline_model_parallel_layout" in name for name in run.native_args)


def check_layout(run: Run) -> Iterator[Finding]:
    yield from _replicas(run)
    if shape := run.model.architecture:
        yield from check_tensor_split(run, shape, "model.parallel.tensor")
        yield from _pipeline_split(run, shape)
        yield from _expert_split(run, shape)


def check_batch(run: Run, micro: int, prompts_unit: int = 1) -> Iterator[Finding]:
    """Whether each replica gets whole micro-batches of `micro` samples. The fix keeps to `prompts_unit`."""
    algorithm, replicas = run.algorithm, data_parallel(run)
    if replicas is None or algorithm.samples_per_step % algorithm.minibatches:
        return  # Those are reported first.
    if algorithm.samples_per_update % (replicas * micro):
        message = (
            f"An update's {algorithm.samples_per_update} samples cannot be split over {replicas} data-parallel "
            f"replicas in micro-batches of {micro}; Megatron would fail as it starts. "
            f"Try algorithm.prompts_per_step={next_fitting_prompts(run, replicas * micro, prompts_unit)}."
        )
        keys = ("algorithm.prompts_per_step", "algorithm.group_size", "optim.micro_batch_size")
        yield error("batch-not-divisible", message, *keys)


def check_tensor_split(run: Run, shape: Architecture, key: str) -> Iterator[Finding]:
    """Whether as many GPUs as `key` holds can share each layer."""
    tensor = run.value(key)
    if not _shares_layers(run, shape, tensor):
        message = (
            f"{key}={tensor} must divide {_tensor_unit(run, shape)}, to split the model's heads, groups and widths, "
            f"and divide or be a multiple of its {shape.kv_heads} key and value heads. "
            f"Try {key}={_nearest_tensor(run, shape, tensor)}."
        )
        yield _not_divisible(message, key)


def _tensor_unit(run: Run, shape: Architecture) -> int:
    # The validator has only the heads. The rest fails in MambaMixer.__init__ and ColumnParallelLinear.__init__.
    mamba_groups = (native_count(run, "mamba-num-groups") or MAMBA_GROUPS) if shape.layer_pattern else 0
    return math.gcd(shape.attention_heads, mamba_groups, 0 if shape.experts else shape.ffn_hidden_size)


def _shares_layers(run: Run, shape: Architecture, size: int) -> bool:
    return _tensor_unit(run, shape) % size == 0 and (shape.kv_heads % size == 0 or size % shape.kv_heads == 0)


def _nearest_tensor(run: Run, shape: Architecture | None, wanted: int) -> int:
    """The largest size up to `wanted` that suits the model, and the GPUs that the other splits leave."""
    parallel = run.model.parallel
    room = run.training_gpus // math.gcd(run.training_gpus, parallel.pipeline * parallel.context)
    sizes = (size for size in range(1, min(wanted, room) + 1) if room % size == 0)
    return max((size for size in sizes if shape is None or _shares_layers(run, shape, size)), default=1)


def _replicas(run: Run) -> Iterator[Finding]:
    parallel, gpus, shape = run.model.parallel, run.training_gpus, run.model.architecture
    if data_parallel(run) or gpus < 1:
        return
    tensor = _nearest_tensor(run, shape, parallel.tensor)
    pipeline = math.gcd(parallel.pipeline, gpus // tensor)
    nearest = {
        "tensor": tensor,
        "pipeline": pipeline,
        "context": math.gcd(parallel.context, gpus // tensor // pipeline),
    }
    fix = " ".join(f"model.parallel.{kind}={size}" for kind, size in nearest.items() if size != getattr(parallel, kind))
    message = (
        f"Tensor {parallel.tensor} x pipeline {parallel.pipeline} x context {parallel.context} = "
        f"{parallel.gpus_per_replica} GPUs a replica does not divide the run's {gpus} that train. Try {fix}."
    )
    yield _not_divisible(message, "model.parallel.tensor", "hardware.nodes", "hardware.gpus_per_node")


def _pipeline_split(run: Run, shape: Architecture) -> Iterator[Finding]:
    key, stages = "model.parallel.pipeline", run.model.parallel.pipeline
    names = (*UNEVEN_STAGES, *COUNTED_AS_LAYERS, LAYERS_A_CHUNK, CHUNKS_A_STAGE)
    given = {f"native.{run.backend.name}.{name}": value for name in names if (value := run.native_args.get(name))}
    if "|" in (shape.layer_pattern or "") or run.native_args.get(STAGE_LAYOUT):  # These mark the stages themselves.
        return
    if not (problem := _stage_problem(run, shape)):
        return
    fix = [f"{name}=false" for name in given]
    if shape.layers % stages:
        fix.append(f"{key}={math.gcd(shape.layers, stages)}")
    given_text = " and ".join(f"{name}={str(value).lower()}" for name, value in given.items())
    message = f"With {key}={stages}{given_text and ' and '}{given_text}, {problem}. Try {' '.join(fix)}."
    yield _not_divisible(message, key, *given)


def _stage_problem(run: Run, shape: Architecture) -> str | None:
    # Beyond the validator: get_num_layers_to_build in transformer_block.py, and select_pipeline_segment for hybrids.
    stages = run.model.parallel.pipeline
    ends = [size for name in UNEVEN_STAGES if (size := native_count(run, name))]
    extra = sum(bool(run.native_args.get(name)) for name in COUNTED_AS_LAYERS)
    chunk, chunks = native_count(run, LAYERS_A_CHUNK), native_count(run, CHUNKS_A_STAGE)
    if shape.layer_pattern and (extra or chunk or chunks):
        return "a hybrid's stages are set twice, as its layer pattern decides them"
    if (ends and (extra or chunk)) or (chunk and chunks):
        return "the stages are sized in two ways"
    if stages == 1 and (ends or extra or chunk or chunks):
        return "there is only one stage to size"
    layers_left, stages_left = shape.layers + extra - sum(ends), stages - len(ends)
    fits = layers_left > 0 and layers_left % stages_left == 0 if stages_left else layers_left == 0
    if not fits:
        others = "whose others are equal" if ends else "of one size"
        return f"the model's {shape.layers} layers cannot be cut into stages {others}"
    sizes = [*ends, *([layers_left // stages_left] if stages_left else [])]
    if any(size % (chunk or chunks or 1) for size in sizes):
        return f"stages of {' and '.join(map(str, sizes))} layers cannot be cut into equal virtual ones"
    return None


def _expert_split(run: Run, shape: Architecture) -> Iterator[Finding]:
    parallel, key = run.model.parallel, "model.parallel.expert"
    if shape.experts is None and parallel.expert > 1:
        yield _not_divisible(f"{key} is {parallel.expert}, but the model has no experts. Use {key}=1.", key)
        return
    if not data_parallel(run):
        return
    # initialize_model_parallel makes the experts' groups for a dense model too.
    tensor_key = f"native.{run.backend.name}.{EXPERT_TENSOR}"
    tensor, stage = native_count(run, EXPERT_TENSOR) or parallel.tensor, run.training_gpus // parallel.pipeline
    width, experts = shape.expert_ffn_hidden_size or 0, shape.experts or 1
    if stage % tensor or width % tensor:
        also = f" and an expert's width of {width}" if width else ""
        message = (
            f"The experts' tensor parallelism of {tensor} must divide the {stage} GPUs of a pipeline stage{also}. "
            f"Try {tensor_key}={math.gcd(tensor, stage, width)}."
        )
        yield _not_divisible(message, tensor_key, "model.parallel.tensor")
    elif (room := stage // tensor) % parallel.expert or experts % parallel.expert:
        fixes = [f"{key}={math.gcd(experts, room)}"]
        if stage % parallel.expert == experts % parallel.expert == 0:
            fixes.insert(0, f"{tensor_key}={math.gcd(tensor, stage // parallel.expert)}")
        message = (
            f"{key}={parallel.expert} must divide the model's {experts} experts, and expert tensor {tensor} x "
            f"expert {parallel.expert} x pipeline {parallel.pipeline} must divide the {run.training_gpus} GPUs that "
            f"train. Try {' or '.join(fixes)}."
        )
        yield _not_divisible(message, key, "hardware.nodes")


def _not_divisible(message: str, *keys: str) -> Finding:
    return error("layout-not-divisible", message, *keys)
