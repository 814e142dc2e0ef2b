"""What Megatron-RL would refuse, or fail on later."""

from __future__ import annotations

import math
import os
import shlex
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from rlrun.backends import checks, framework
from rlrun.backends.base import Facts
from rlrun.backends.checks import data_parallel
from rlrun.backends.mcore import checks as mcore_checks
from rlrun.backends.megatron import translate
from rlrun.backends.megatron.translate import CACHE_REQUESTS, CACHE_SIZE, EngineCache
from rlrun.backends.megatron.versions import key_of
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, needs, note, warning
from rlrun.memory.usage import GIB, native_count
from rlrun.probe.needs import Need

TITLE = "Megatron-RL"
FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "nemotron_h")
_ENGINE_STAGES = "rl-inference-pipeline-model-parallel-size"
_ENGINE_EXPERTS = "rl-inference-expert-model-parallel-size"
_ENGINE_EXPERT_TENSOR = "rl-inference-expert-tensor-model-parallel-size"
_LEAST_SHARE_OF_KEYS = 1 / 8
_ABSENT = 3
_FIND = f"""
import importlib.util, sys
sys.path = [folder for folder in (*sys.argv[2:], *sys.path) if folder]
try:
    found = importlib.util.find_spec(sys.argv[1])
except ModuleNotFoundError:
    found = None
sys.exit(0 if found else {_ABSENT})
"""


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from checks.check_cuda(run, TITLE, "2x8h100")
    if run.run.seed == 0:
        yield error("bad-value", "run.seed is 0, but Megatron needs a positive seed.", "run.seed", fix=["run.seed=1"])
    yield from mcore_checks.check_model(run, FAMILIES, TITLE, has_rope_factor=True)
    rollout = run.rollout
    nuclei = {"rollout.top_p": rollout.top_p, "rollout.eval_top_p": rollout.eval_top_p}
    if rollout.top_k and (both := [key for key, share in nuclei.items() if share < 1]):
        message, fix = "Megatron's engine samples with a top-k or a top-p, not both.", [f"{key}=1" for key in both]
        yield error("conflict", message, "rollout.top_k", *both, fix=fix, otherwise="rollout.top_k=null")
    yield from _engine(run)
    yield from _batch(run)
    yield from _lengths(run)
    yield from _training(run, facts)
    if cache := translate.engine_cache(run):
        yield from _engine_cache(run, cache)


@dataclass(frozen=True)
class Package:
    """A need: a package that only some runs take. The backend's interpreter finds it, and does not import it."""

    python: str
    path: str | None
    """Its PYTHONPATH, if not the shell's."""
    module: str
    name: str
    purpose: str
    otherwise: str
    """An override that does without it."""
    key: str = "backend.python"

    def check(self, *, use_network: bool) -> Finding | None:
        # As a variable, the run's path would have Python run its `sitecustomize`.
        command = [self.python, "-B", "-c", _FIND, self.module, *(self.path or "").split(os.pathsep)]
        variables = {**os.environ, **({"PYTHONPATH": ""} if self.path else {})}
        try:
            asked = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return None  # The interpreter is a need of its own.
        if asked.returncode != _ABSENT:
            return None
        message = (
            f"{self.purpose} takes {self.name}, which {self.python} lacks. "
            f"Run `{shlex.quote(self.python)} -m pip install {self.name}`, or add {self.otherwise}."
        )
        return needs("missing-package", message, self.key)


def package_needs(run: Run) -> Iterator[Need]:
    python = run.backend.python
    if not python:
        return
    if translate.converts_weights(run):
        path = framework.variables_with_checkout(run).get("PYTHONPATH")
        purpose = "Converting model.path into Megatron's format"
        yield Package(python, path, "megatron.bridge", "megatron-bridge", purpose, "model.megatron_checkpoint=FOLDER")
    if run.native_args.get("async-save") and run.native_args.get("async-strategy") != "mcore":
        path, fix = run.variables.get("PYTHONPATH"), "native.megatron.async-save=false"
        yield Package(python, path, "nvidia_resiliency_ext", "nvidia-resiliency-ext", "An asynchronous save", fix)


def _engine(run: Run) -> Iterator[Finding]:
    """Check the layout that generates. Its sizes default to training's: see build_inference_pg_collection."""
    shape, parallel, key = run.model.architecture, run.model.parallel, "rollout.engine_gpus"
    if not (shape and data_parallel(run)):
        return
    tensor = translate.engine_tensor(run) or parallel.tensor
    stages = native_count(run, _ENGINE_STAGES) or parallel.pipeline
    experts = _engine_experts(run)
    training_expert_tensor = native_count(run, mcore_checks.EXPERT_TENSOR) or parallel.tensor
    expert_tensor = native_count(run, _ENGINE_EXPERT_TENSOR) or training_expert_tensor
    names = (_ENGINE_STAGES, _ENGINE_EXPERTS, _ENGINE_EXPERT_TENSOR)
    keys = [key_of(name) for name in names if native_count(run, name)]
    gpus, uneven = run.training_gpus, stages != parallel.pipeline and shape.layers % stages
    if keys and (uneven or (shape.experts or 1) % experts or gpus % (expert_tensor * experts * stages)):
        message = (
            f"For generation, expert tensor {expert_tensor} x expert {experts} x pipeline {stages} must divide the "
            f"run's {gpus} GPUs, and suit the model's {shape.layers} layers and {shape.experts or 'no'} experts."
        )
        yield error("layout-not-divisible", message, *keys, fix=[f"{name}=false" for name in keys])
    elif gpus % stages or (gpus // stages % tensor and tensor == parallel.tensor):
        message = f"An engine of {tensor} GPUs x pipeline {stages} does not divide the run's {gpus} GPUs."
        yield error("layout-not-divisible", message, key, fix=[f"{key_of(_ENGINE_STAGES)}=false"])
    elif tensor != parallel.tensor:
        yield from checks.check_engine_size(run, mcore_checks.tensor_parts(run), gpus // stages)


def _engine_experts(run: Run) -> int:
    return native_count(run, _ENGINE_EXPERTS) or run.model.parallel.expert


def _batch(run: Run) -> Iterator[Finding]:
    shape, experts = run.model.architecture, _engine_experts(run)
    prompts = run.algorithm.prompts_per_step
    # get_environment_rollouts in rl_utils.py
    prompts_unit = experts if shape and shape.experts and shape.experts % experts == 0 else 1
    if prompts % prompts_unit:
        fitting = checks.next_fitting_prompts(run, data_parallel(run) or 1, experts)
        message = (
            f"A rollout's {prompts} prompts cannot be split over the {experts} expert-parallel GPUs that generate; "
            "Megatron would fail at the first rollout."
        )
        fix = [f"algorithm.prompts_per_step={fitting}"]
        yield error("batch-not-divisible", message, "algorithm.prompts_per_step", "model.parallel.expert", fix=fix)
    else:
        yield from checks.check_batch(run, TITLE, 1, prompts_unit=prompts_unit)


def _lengths(run: Run) -> Iterator[Finding]:
    rollout, parallel, length = run.rollout, run.model.parallel, translate.sequence_length(run)
    parts = [key for key in ("rollout.max_prompt_tokens", "rollout.max_response_tokens") if run.value(key)]
    nulls = [f"{key}=null" for key in parts]
    if length is None:
        message = "Megatron needs one limit for a prompt and its response."
        fix = ["rollout.max_total_tokens=8192", *nulls]
        yield error("no-length-limit", message, "rollout.max_total_tokens", fix=fix)
        return
    if parts and rollout.max_total_tokens:
        message = f"Megatron limits only a prompt and its response together, and would ignore {' and '.join(parts)}."
        yield error("unsupported", message, *parts, fix=nulls)
    # _split_along_first_dim in tensor_parallel/mappings.py; the validator has only the context's part.
    unit = parallel.tensor if run.native_args.get("sequence-parallel") else 1
    if parallel.context > 1:
        unit *= 2 * parallel.context
    if length % unit:
        key = translate.length_keys(run)[0]
        message = (
            f"A sequence of {length} tokens cannot be split {unit} ways for sequence and context parallelism; Megatron "
            "would fail after the first rollout."
        )
        fix = [f"{key}={run.value(key) + -length % unit}"]
        yield error("length-not-divisible", message, key, "model.parallel.tensor", fix=fix)


def _training(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from mcore_checks.check_warmup(run, facts.steps)
    if run.algorithm.loss_aggregation == "sequence_mean" and run.native_args.get(translate.PACKING):
        message = "Megatron averages over a micro-batch's tokens, which is sequence_mean only for one unpacked sample."
        keys = ("algorithm.loss_aggregation", key_of(translate.PACKING))
        fix = [f"{key_of(translate.PACKING)}=false"]
        yield error("unsupported", message, *keys, fix=fix, otherwise="algorithm.loss_aggregation=token_mean")
    if run.optim.offload:
        savings = "Optimiser offload and recomputation are on" if run.model.recompute else "Optimiser offload is on"
        message = f"{savings}. With the RL loop, that has run only on a CPU."
        yield note("offload", message, "optim.offload", "model.recompute")


def _engine_cache(run: Run, cache: EngineCache) -> Iterator[Finding]:
    size, limit = key_of(CACHE_SIZE), key_of(CACHE_REQUESTS)
    requests = native_count(run, CACHE_REQUESTS) if CACHE_REQUESTS in run.native_args else cache.default_requests()
    fitting = cache.fitting_requests()
    blocks, fix = cache.blocks(requests), [f"{limit}={fitting}"]
    holds = f"Of its {cache.buffer / GIB:g} GiB, the engine's cache keeps {max(blocks, 0)} blocks for keys and values"
    if cache.blocks(fitting) < cache.sample_blocks:
        least = cache.unit * (cache.state + cache.sample_blocks * cache.block) + cache.block
        enough = math.ceil(100 * least / (1 - (cache.mamba_ratio or 0)) / GIB) / 100
        message = f"{holds}, and one sample takes {cache.sample_blocks}."
        yield error("engine-cache", message, size, fix=[f"{size}={enough:g}"])
    elif blocks < cache.sample_blocks:
        yield error("engine-cache", f"{holds}, and one sample takes {cache.sample_blocks}.", limit, size, fix=fix)
    elif (requests or 0) % cache.tensor or (requests or blocks) > cache.step_tokens:
        message = (
            f"The engine's requests must be a multiple of its {cache.tensor} GPUs, and at most {cache.step_tokens}."
        )
        yield error("engine-cache", message, limit, fix=fix)
    elif requests != fitting and not cache.mamba_ratio and blocks * cache.block < _LEAST_SHARE_OF_KEYS * cache.buffer:
        samples = blocks // cache.sample_blocks
        message = f"{holds}, or {samples} whole samples: Mamba's states take the rest, and most requests would wait."
        yield warning("engine-cache", message, limit, fix=fix)
