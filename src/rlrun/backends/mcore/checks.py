"""Whether Megatron-Core can build a model from flags, and split it over the GPUs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from rlrun.backends import checks
from rlrun.backends.checks import Part, check_split, data_parallel
from rlrun.config.architecture import Architecture
from rlrun.config.overrides import assignment
from rlrun.config.schema import Run
from rlrun.findings import Finding, difference, error
from rlrun.memory.usage import native_count

MAMBA_GROUPS = 8
UNEVEN_STAGES = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
COUNTED_AS_LAYERS = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")
LAYERS_A_CHUNK = "num-layers-per-virtual-pipeline-stage"
CHUNKS_A_STAGE = "num-virtual-stages-per-pipeline-rank"
STAGE_LAYOUT = "pipeline-model-parallel-layout"
EXPERT_TENSOR = "expert-tensor-parallel-size"
BUILT_ROPE_FACTOR = 8


def check_model(run: Run, families: Collection[str], title: str, *, has_rope_factor: bool = False) -> Iterator[Finding]:
    """Check that the framework `title`, which has these families, can build the model and split it over the GPUs."""
    yield from _buildable(run, families, title)
    yield from checks.check_replicas(run, tensor_parts=tensor_parts(run))
    if shape := run.model.architecture:
        yield from check_tensor_split(run)
        yield from _pipeline_split(run, shape)
        yield from _expert_split(run, shape)
        if not has_rope_factor:
            yield from _rope_scaling(shape, title)


def check_warmup(run: Run, steps: int) -> Iterator[Finding]:
    # megatron/core/optimizer_param_scheduler.py, OptimizerParamScheduler.__init__, which runs after the model is built.
    if run.optim.warmup_steps >= steps > 0:
        message = (
            f"optim.warmup_steps={run.optim.warmup_steps} must be less than the run's {steps} steps, or Megatron fails "
            "at start-up."
        )
        fix = [f"optim.warmup_steps={steps // 10}"]
        yield error("warmup-too-long", message, "optim.warmup_steps", "run.steps", fix=fix)


def note_weight_decay(run: Run) -> Iterator[Finding]:
    if run.optim.weight_decay:
        message = (
            "Megatron's optimiser does not decay biases or the weights of norms; the embedded trainer shrinks those "
            f"too, by {run.optim.lr * run.optim.weight_decay:.1g} of their size an update."
        )
        yield difference("weight-decay-differs", message, "optim.weight_decay")


def check_tensor_split(run: Run) -> Iterator[Finding]:
    parallel = run.model.parallel
    room = run.training_gpus // math.gcd(run.training_gpus, parallel.pipeline * parallel.context)
    return check_split("model.parallel.tensor", parallel.tensor, tensor_parts(run), gpus=max(room, 0))


def tensor_parts(run: Run) -> list[Part]:
    """List what the GPUs that share a layer must divide."""
    shape, parts = run.model.architecture, checks.heads(run)
    # The validator has only the heads. The rest fails in MambaMixer.__init__ and ColumnParallelLinear.__init__.
    if shape and shape.layer_pattern:
        parts.append(Part(native_count(run, "mamba-num-groups") or MAMBA_GROUPS, "Mamba groups of the model"))
    if shape and not shape.experts:
        parts.append(Part(shape.ffn_hidden_size, "units of the model's feed-forward layers"))
    return parts


def has_own_stages(run: Run) -> bool:
    """Tell whether native keys size the pipeline's stages, in a framework that takes TransformerConfig's own fields."""
    return any("pipeline_stage" in name or "pipeline_model_parallel_layout" in name for name in run.native_args)


def _buildable(run: Run, families: Collection[str], title: str) -> Iterator[Finding]:
    shape = run.model.architecture
    otherwise = "backend=skyrl or backend=embedded, which all build it from its config.json"
    if shape is None or shape.family not in families:
        no_shape = "has no model.architecture, and no config.json on this machine gives one"
        has = f"is of the family {shape.family}" if shape else no_shape
        message = (
            f"{title} builds a model from flags, which rlrun knows for the families {', '.join(families)}; "
            f"model={run.model.name} {has}."
        )
        key = "model.architecture.family"
        if run.model.path:
            yield error("unknown-family", message, key, fix=["backend=verl"], otherwise=otherwise)
        else:
            yield error("unknown-family", message, key, fix=["model=qwen3_8b"], otherwise="another of those families")
    elif shape.undescribed:
        message = f"{title} builds a model from flags, and rlrun has none for this one's {shape.undescribed}."
        fix = ["backend=verl"]
        yield error("unknown-architecture", message, "model.architecture.undescribed", fix=fix, otherwise=otherwise)


def _rope_scaling(shape: Architecture, title: str) -> Iterator[Finding]:
    if shape.llama3_rope_factor not in (None, BUILT_ROPE_FACTOR):
        message = (
            f"The model's rope scaling has a factor of {shape.llama3_rope_factor:g}. {title} parses "
            f"--rope-scaling-factor, but the source that was read builds the model with {BUILT_ROPE_FACTOR}, so "
            "distant positions are encoded differently. Check that yours passes it to GPTModel."
        )
        yield difference("rope-scaling-differs", message, "model.architecture.llama3_rope_factor")


def _pipeline_split(run: Run, shape: Architecture) -> Iterator[Finding]:
    key, stages = "model.parallel.pipeline", run.model.parallel.pipeline
    if "|" in (shape.layer_pattern or "") or run.native_args.get(STAGE_LAYOUT):  # These mark the stages themselves.
        return
    names = (*UNEVEN_STAGES, *COUNTED_AS_LAYERS, LAYERS_A_CHUNK, CHUNKS_A_STAGE)
    sizing = {f"native.{run.backend.name}.{name}": run.native_args[name] for name in filter(run.native_args.get, names)}
    if not sizing:
        yield from checks.check_layers(run)
    elif problem := _stage_problem(run, shape):
        fix = [f"{name}=false" for name in sizing]
        if shape.layers % stages:
            fix.append(f"{key}={math.gcd(shape.layers, stages)}")
        causes = " and ".join(assignment(*pair) for pair in {key: stages, **sizing}.items())
        yield error("layout-not-divisible", f"With {causes}, {problem}.", key, *sizing, fix=fix)


def _stage_problem(run: Run, shape: Architecture) -> str | None:
    # Beyond the validator: get_num_layers_to_build in transformer_block.py, and select_pipeline_segment for hybrids.
    stages = run.model.parallel.pipeline
    ends = list(filter(None, (native_count(run, name) for name in UNEVEN_STAGES)))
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
        yield from checks.check_experts(run)
        return
    if not data_parallel(run):
        return
    # initialize_model_parallel makes the experts' groups for a dense model too.
    tensor_key = f"native.{run.backend.name}.{EXPERT_TENSOR}"
    tensor, stage = native_count(run, EXPERT_TENSOR) or parallel.tensor, run.training_gpus // parallel.pipeline
    parts = [Part(stage, "GPUs of a pipeline stage"), Part(shape.expert_ffn_hidden_size or 0, "units of an expert")]
    if not all(part.fits(tensor) for part in parts):
        yield from check_split(tensor_key, tensor, parts, "model.parallel.tensor")
    elif stage % parallel.expert or (shape.experts or 1) % parallel.expert:
        yield from checks.check_experts(run, Part(stage // tensor, "tensor-parallel groups of a pipeline stage"))
    elif stage // tensor % parallel.expert:
        message = (
            f"Expert tensor {tensor} x expert {parallel.expert} x pipeline {parallel.pipeline} must divide the "
            f"{run.training_gpus} GPUs that train."
        )
        fix = [f"{tensor_key}={math.gcd(tensor, stage // parallel.expert)}"]
        otherwise = f"{key}={math.gcd(parallel.expert, stage // tensor)}"
        yield error("layout-not-divisible", message, key, "hardware.nodes", fix=fix, otherwise=otherwise)
