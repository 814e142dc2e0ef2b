"""A run's memory in bytes: on its fullest GPU while training and while generating, on a node, and on disk."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from rlrun.config.architecture import Architecture
from rlrun.memory.sizes import Block, Sizes, sizes_of, together
from rlrun.memory.usage import BF16, FP32, GIB, Critic, Held, State, Usage, held

Parts = Mapping[str, int]

_ADAPTER_GRADIENT, _ADAPTER_MOMENTS = FP32, 2 * FP32


@dataclass(frozen=True)
class Estimate:
    """A run's estimated memory, in bytes."""

    parameters: int
    trained_parameters: int
    is_counted_exactly: bool
    training: Parts
    generating: Parts
    pass_tokens: int
    capacity: int | None
    """One GPU's memory, if it is known."""
    engine_need: int
    """The engine's weights, its workspace and the cache of one longest sample."""
    engine_room: int | None
    """The most that the engine may take."""
    host_bytes: int
    """On the fullest node. On a CPU it is the whole peak."""
    checkpoint_bytes: int

    @property
    def training_bytes(self) -> int:
        return sum(self.training.values())

    @property
    def generating_bytes(self) -> int:
        return sum(self.generating.values())

    @property
    def loads(self) -> dict[str, float]:
        """Each demand as a fraction of the memory available to it."""
        demands = {
            "training": (self.training_bytes, self.capacity),
            "generating": (self.generating_bytes, self.capacity),
            "engine": (self.engine_need, self.engine_room),
        }
        return {name: need / room for name, (need, room) in demands.items() if room}

    @property
    def fits(self) -> bool | None:
        return all(load <= 1 for load in self.loads.values()) if self.capacity else None

    def to_json(self) -> dict[str, Any]:
        def in_gib(size: int | None) -> float | None:
            return None if size is None else round(size / GIB, 3)

        def phase(parts: Parts) -> dict[str, float | None]:
            return {name: in_gib(size) for name, size in {**parts, "total": sum(parts.values())}.items()}

        return {
            "parameters": self.parameters,
            "trained_parameters": self.trained_parameters,
            "counted_exactly": self.is_counted_exactly,
            "fits": self.fits,
            "gpu_gib": in_gib(self.capacity),
            "pass_tokens": self.pass_tokens,
            "training_gib": phase(self.training),
            "generating_gib": phase(self.generating),
            "host_gib": in_gib(self.host_bytes),
            "checkpoint_gib": in_gib(self.checkpoint_bytes),
        }


class _Stage(NamedTuple):
    """One pipeline stage."""

    layers: int
    body: Block
    outer_weights: int
    passes_in_flight: int
    has_logits: bool


class _Gpu(NamedTuple):
    """The memory of one GPU of a stage, and of its process on the host."""

    training: Parts
    generating: Parts
    host_bytes: int


@lru_cache(maxsize=4096)
def estimate(usage: Usage) -> Estimate:
    layout, state, sizes = usage.layout, usage.state, sizes_of(usage.layout.shape)
    engine, engine_need, engine_room = _engine(usage, sizes)
    stages = _stages(layout.shape, layout.parallel.pipeline, usage.end_stages)
    gpus = [_gpu(usage, sizes, stage, engine) for stage in stages]
    training = max((gpu.training for gpu in gpus), key=lambda parts: sum(parts.values()))
    generating = max((gpu.generating for gpu in gpus), key=lambda parts: sum(parts.values()))
    if layout.gpus_per_node:
        processes = min(layout.gpus_per_node, layout.training_gpus)
        host = max(processes * max(gpu.host_bytes for gpu in gpus), state.loading * sizes.parameters)
    else:
        host = max(sum(training.values()), sum(generating.values()))
    adapters = layout.lora_rank * sizes.body.adapter_weights
    checkpoint = _checkpoint(state, layout.lora_rank, sizes)
    if usage.critic:
        checkpoint += _checkpoint(usage.critic.state, usage.critic.lora_rank, sizes)
    return Estimate(
        parameters=sizes.parameters,
        trained_parameters=adapters or sizes.parameters,
        is_counted_exactly=layout.is_counted_exactly,
        training=training,
        generating=generating,
        pass_tokens=usage.largest_pass.tokens,
        capacity=layout.capacity,
        engine_need=engine_need,
        engine_room=engine_room,
        host_bytes=host,
        checkpoint_bytes=checkpoint,
    )


def _checkpoint(state: State, lora_rank: int, sizes: Sizes) -> int:
    if adapters := lora_rank * sizes.body.adapter_weights:
        frozen = sizes.parameters * state.weights * state.saves_frozen_weights
        return frozen + adapters * (FP32 + _ADAPTER_MOMENTS * state.saves_optimizer)
    return sizes.parameters * (state.weights + state.optimizer * state.saves_optimizer)


@lru_cache(maxsize=256)
def _stages(shape: Architecture, count: int, ends: tuple[int | None, ...]) -> tuple[_Stage, ...]:
    """Return the stages that can be the fullest: the first, the second (most passes in flight), and the last."""
    sizes = sizes_of(shape)
    layers = sizes.layers
    if count == 1:
        return (_Stage(len(layers), sizes.body, sizes.outer_weights, 1, True),)
    given = [size for size in ends if size]
    usual = max(-(-(len(layers) - sum(given)) // max(count - len(given), 1)), 1)
    first, last = (size or usual for size in ends)
    parts = [(layers[:first], sizes.embedding, count), (layers[-last:], sizes.embedding, 1)]
    parts += [(layers[first : first + usual], 0, count - 1)] if count > 2 else []
    return tuple(_Stage(len(own), together(own), outer, passes, passes == 1) for own, outer, passes in parts)


def _gpu(usage: Usage, sizes: Sizes, stage: _Stage, engine: Parts) -> _Gpu:
    layout, state = usage.layout, usage.state
    kept = dict(_state(usage, stage))
    freed = held(gradients=state.frees_gradients)
    on_host = state.offloaded | (state.parked - freed)
    local = _share(usage, stage, is_sharded="weights" in state.sharded)
    copies = state.working_copies * _share(usage, stage._replace(outer_weights=0), is_sharded=False)
    training: dict[str, float] = {part: 0 if part in state.offloaded else size for part, size in kept.items()}
    training["working_copies"] = copies + _gathered(usage, sizes)
    training |= _pass(usage, sizes, stage)
    if layout.colocated and usage.engine.stays:
        training |= engine
    generating: dict[str, float] = {}
    if layout.colocated:
        generating |= {part: 0 if part in on_host | freed else size for part, size in kept.items()}
        generating["working_copies"] = 0 if usage.engine.has_own_weights else copies
    host = sum(kept[part] for part in on_host) + state.host_copies * local
    if usage.critic and not usage.critic.has_own_gpus:
        active, idle, critic_host = _critic(usage, usage.critic, stage)
        vacated = sum(kept[part] for part in (state.parked | freed) - state.offloaded)
        training["critic"] = max(idle, active - vacated)  # What it adds to the fuller of the two updates.
        if layout.colocated:
            generating["critic"] = idle
        host += critic_host
    generating |= engine
    training["runtime"] = generating["runtime"] = usage.runtime_bytes
    if usage.engine.cache_is_pageable and layout.capacity:
        excess = max(sum(generating.values()) - layout.capacity, 0)
        generating["kv_cache"] = max(generating["kv_cache"] - excess, _sample_cache(usage, sizes))

    host += engine["engine_weights"] if usage.engine.sleeps_on_host and layout.colocated else 0
    return _Gpu(_as_ints(training), _as_ints(generating), int(host))


def _critic(usage: Usage, critic: Critic, stage: _Stage) -> tuple[float, float, float]:
    """Return what the critic holds on a GPU during its own update, and at other times, and what on the host."""
    state = replace(critic.state, reference=0)
    own = replace(usage, state=state, layout=replace(usage.layout, lora_rank=critic.lora_rank))
    kept, freed = dict(_state(own, stage)), held(gradients=state.frees_gradients)
    on_host = state.offloaded | (state.parked - freed)
    active = sum(size for part, size in kept.items() if part not in state.offloaded)
    idle = sum(size for part, size in kept.items() if part not in on_host | freed)
    copies = state.host_copies * _share(own, stage, is_sharded="weights" in state.sharded)
    return active, idle, sum(kept[part] for part in on_host) + copies


def _as_ints(parts: Mapping[str, float]) -> Parts:
    return {name: int(size) for name, size in parts.items()}


def _share(usage: Usage, stage: _Stage, *, is_sharded: bool) -> float:
    """Count the weights of a stage that one GPU holds."""
    layout, parallel = usage.layout, usage.layout.parallel
    dense, experts = stage.body.weights + stage.outer_weights, stage.body.expert_weights
    if is_sharded:
        gpus = layout.training_gpus // parallel.pipeline
        return (dense + experts) / min(usage.state.shards or gpus, gpus)
    return dense / parallel.tensor + experts / (parallel.expert * (usage.expert_tensor or parallel.tensor))


def _state(usage: Usage, stage: _Stage) -> Iterator[tuple[Held, float]]:
    state, adapters = usage.state, usage.layout.lora_rank * stage.body.adapter_weights
    adapted = stage._replace(body=Block(weights=adapters), outer_weights=0)
    # Bytes for each of the model's own weights, and for each of the adapters'.
    bytes_per_weight: dict[Held, tuple[int, int]] = {
        "weights": (state.weights, FP32),
        "gradients": (0 if adapters else state.gradients, _ADAPTER_GRADIENT),
        "optimizer": (0 if adapters else state.optimizer, _ADAPTER_MOMENTS),
        "reference": (state.reference, 0),
    }
    for part, (own, added) in bytes_per_weight.items():
        split = part in state.sharded
        yield part, own * _share(usage, stage, is_sharded=split) + added * _share(usage, adapted, is_sharded=split)


def _gathered(usage: Usage, sizes: Sizes) -> int:
    """Count what FSDP holds whole in bf16: outer weights and two layers, and gradients of outer weights and one."""
    if "weights" not in usage.state.sharded:
        return 0
    layer = max(one.all_weights for one in set(sizes.layers))
    gradients = 0 if usage.layout.lora_rank else sizes.outer_weights + layer
    return BF16 * (sizes.outer_weights + 2 * layer + gradients)


def _pass(usage: Usage, sizes: Sizes, stage: _Stage) -> dict[str, float]:
    layout, largest = usage.layout, usage.largest_pass
    tokens = largest.tokens / layout.parallel.context
    logits = tokens * largest.scored_share * sizes.vocabulary * largest.logit_bytes * stage.has_logits
    on_gpu = tokens / layout.parallel.tensor
    kept = computed = on_gpu * stage.passes_in_flight * stage.body.activations * largest.activation_bytes
    wasted = largest.waste * computed
    if layout.recompute:
        inputs = stage.passes_in_flight * stage.layers * layout.shape.hidden_size * largest.number_bytes
        # A recomputed layer is held with its gradients, but in the room of the freed logits or the allocator's waste.
        layer = 2 * max(one.activations for one in set(sizes.layers)) * largest.activation_bytes
        kept = on_gpu * inputs + max(on_gpu * layer - logits - wasted, 0)
    return {"activations": kept + wasted, "logits": logits}


def _sample_cache(usage: Usage, sizes: Sizes) -> float:
    """Return one sample's cache on one GPU. KV heads are copied if the engine has more GPUs than heads."""
    engine = usage.engine
    tokens = engine.window_tokens or usage.sample_tokens
    keys = tokens * sizes.body.cached * engine.number_bytes / min(engine.gpus, usage.layout.shape.kv_heads)
    return keys + sizes.body.state * FP32 / engine.gpus


def _engine(usage: Usage, sizes: Sizes) -> tuple[Parts, int, int | None]:
    """Return the engine's parts on one GPU, the least that it needs, and the most that it may take."""
    engine, capacity = usage.engine, usage.layout.capacity
    weights = sizes.parameters * engine.number_bytes / engine.gpus if engine.has_own_weights else 0
    fixed, sample = weights + engine.workspace_bytes, _sample_cache(usage, sizes)
    room = max(int(capacity * engine.fraction), 1) if capacity and engine.fraction else None
    cache = max(room - fixed if room else engine.cache_bytes, sample)
    parts = {"engine_weights": weights, "engine_workspace": engine.workspace_bytes, "kv_cache": cache}
    return _as_ints(parts), int(fixed + sample), room
