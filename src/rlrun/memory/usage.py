"""How a backend says what it does with memory. The estimate reads nothing else, so a `Usage` is its cache key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from rlrun.config.architecture import Architecture
from rlrun.config.schema import Parallel, Run
from rlrun.config.types import NativeScalar
from rlrun.memory.sizes import EXACT_FAMILIES

GIB = 2**30
BF16, FP32 = 2, 4
EAGER = 1.4
"""transformers' layers keep this many times the activations of fused ones: the steps of norms, rope and gates."""
_SCRATCH_VOCABULARY = 256
"""A model from scratch has the env's words."""
_MAX_LAYERS = 10_000

Held = Literal["weights", "gradients", "optimizer", "reference"]
EVERYTHING: frozenset[Held] = frozenset({"weights", "gradients", "optimizer", "reference"})

Remedy = tuple[tuple[str, NativeScalar | None], ...]
"""Overrides that save memory together. None removes a native key."""


@dataclass(frozen=True)
class State:
    """What the trainer holds from step to step. Numbers are bytes for each weight."""

    weights: int
    gradients: int
    optimizer: int
    """Includes the fp32 master copy of lower-precision weights."""
    reference: int = 0
    working_copies: int = 0
    """The weights again, as the forward pass reads them."""
    host_copies: float = 0
    """More that each process keeps in host memory, of the weights that it holds."""
    loading: int = 0
    """What one process needs, of the whole model, to load it."""
    sharded: frozenset[Held] = frozenset()
    """Split over the replicas. Sharded weights are gathered a layer at a time."""
    shards: int | None = None
    """Over how many GPUs, if not over all."""
    offloaded: frozenset[Held] = frozenset()
    """In host memory even during an update."""
    parked: frozenset[Held] = frozenset()
    """In host memory while samples are generated."""
    frees_gradients: bool = False
    """Whether there are none between updates."""
    saves_frozen_weights: bool = True
    saves_optimizer: bool = True


@dataclass(frozen=True)
class Critic:
    """A second trained model, of the policy's shape and split. The two are updated in turn."""

    state: State
    """What either model parks is also in host memory while the other is updated. Its `reference` is not counted."""
    lora_rank: int = 0
    has_own_gpus: bool = False
    """Then it adds only to a checkpoint."""


@dataclass(frozen=True)
class Pass:
    """The largest forward and backward pass, over all the GPUs that share it."""

    tokens: int
    likely_tokens: int
    """With one sample at its limit and the others at half, where that makes the pass smaller."""
    logit_bytes: float
    """The bytes of one logit on one GPU, over all the copies that are alive at once."""
    is_fused: bool = False
    """Whether its layers are fused kernels, and not transformers' own."""
    number_bytes: int = BF16
    scored_share: float = 1.0
    """The part of the tokens that has logits."""
    waste: float = 0.0
    """What the allocator loses for each byte of activations that is computed, whether or not it is kept."""

    @property
    def activation_bytes(self) -> float:
        return self.number_bytes * (1 if self.is_fused else EAGER)


@dataclass(frozen=True)
class Engine:
    """The inference engine. It takes a fraction of each GPU, or else has a cache of a fixed size."""

    gpus: int = 1
    fraction: float | None = None
    cache_bytes: int = 0
    cache_is_pageable: bool = False
    """Whether the cache gives way, into host memory, when there is no room."""
    workspace_bytes: int = 2 * GIB
    number_bytes: int = BF16
    has_own_weights: bool = True
    stays: bool = False
    """Whether it keeps its memory during an update on the same GPUs."""
    sleeps_on_host: bool = False
    """Whether its weights wait in host memory meanwhile, and are not dropped."""
    window_tokens: int | None = None
    """vLLM's `max_model_len`: it does not start unless its cache holds a sample of this length."""


@dataclass(frozen=True)
class Parallelism:
    """The model's shape and its split over GPUs, which mean the same on every backend."""

    shape: Architecture
    is_counted_exactly: bool
    lora_rank: int
    recompute: bool
    parallel: Parallel
    training_gpus: int
    gpus_per_node: int
    """0 on the CPU."""
    capacity: int | None
    colocated: bool

    @classmethod
    def of(cls, run: Run) -> Parallelism | None:
        """Read it from a Run. Return None if the shape is unknown, or the GPUs make no whole replicas."""
        model, hardware = run.model, run.hardware
        gpus = run.training_gpus if hardware.gpus else 1
        shape = model.architecture
        if shape is None or shape.layers > _MAX_LAYERS or gpus < 1 or gpus % model.parallel.gpus_per_replica:
            return None
        if model.from_scratch:
            shape = shape.model_copy(update={"vocab_size": _SCRATCH_VOCABULARY})
        is_known = bool(shape.vocab_size or shape.parameters) and not (model.from_scratch or shape.undescribed)
        gib = hardware.gpu_memory_gib if hardware.gpus else None
        return cls(
            shape=shape,
            is_counted_exactly=is_known and shape.family in EXACT_FAMILIES,
            lora_rank=model.lora.rank,
            recompute=model.recompute,
            parallel=model.parallel,
            training_gpus=gpus,
            gpus_per_node=hardware.gpus_per_node,
            capacity=max(round(gib * GIB), 1) if gib else None,
            colocated=not run.rollout.separate_gpus,
        )

    @property
    def replicas(self) -> int:
        return self.training_gpus // self.parallel.gpus_per_replica


@dataclass(frozen=True)
class Usage:
    """A backend's description of how one run uses memory."""

    layout: Parallelism
    state: State
    largest_pass: Pass
    engine: Engine
    sample_tokens: int
    """The longest sample."""
    critic: Critic | None = None
    runtime_bytes: int = 3 * GIB
    """CUDA's context, NCCL's buffers and the allocator's slack."""
    expert_tensor: int | None = None
    """GPUs that share one expert, if not as many as share the other layers."""
    end_stages: tuple[int | None, ...] = (None, None)
    """Layers of the first and of the last pipeline stage, where they are not an equal share."""
    remedies: tuple[Remedy, ...] = ()
    """The backend's ways to save memory. One that starts with a key which rlrun tries anyway is tried in its place."""


def held(**parts: object) -> frozenset[Held]:
    """Return the parts that are given a true value, as in `held(optimizer=run.optim.offload)`."""
    return frozenset(part for part in EVERYTHING if parts.get(part))


def unpadded_tokens(run: Run, layout: Parallelism, sample_tokens: int, budget: int | None) -> tuple[int, int]:
    """Return a pass's `tokens` and `likely_tokens`, for a trainer that packs to a budget or counts samples."""
    samples = max(run.algorithm.samples_per_update // layout.replicas, 1)
    if budget is None:
        samples = min(samples, run.optim.micro_batch_size or 1)
    room = max(budget or samples * sample_tokens, sample_tokens)
    return min(room, samples * sample_tokens), min(room, (samples + 1) * sample_tokens // 2)


def native_count(run: Run, name: str) -> int | None:
    value = run.native_args.get(name)
    return value if type(value) is int and value > 0 else None
