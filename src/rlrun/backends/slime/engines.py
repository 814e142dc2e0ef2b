"""Whether SGLang's engines fit the GPUs that generate."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rlrun.backends.fixes import removal
from rlrun.backends.slime.native import key_of
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, error, warning

_LONG_NAMES = {"dp": "data", "pp": "pipeline", "ep": "expert"}
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"


def check(run: Run) -> Iterator[Finding]:
    yield from _whole_nodes(run)
    yield from _engine_size(run)
    yield from _inner_parallelism(run)
    yield from _offloading(run)
    yield from _allocator(run)


def variables(run: Run) -> dict[str, str]:
    """Many shells turn expandable segments on, and a job would inherit that."""
    return {_ALLOCATOR: "expandable_segments:False"} if _offloads(run) else {}


def _offloads(run: Run) -> bool:
    """Whether the trainer's processes use torch_memory_saver, which refuses expandable segments."""
    native = run.native_args
    by_default = not run.rollout.separate_gpus and not native.get("no-offload-train")
    return bool(by_default or native.get("offload-train") or native.get("offload"))


def _allocator(run: Run) -> Iterator[Finding]:
    key = f"backend.variables.{_ALLOCATOR}"
    if _offloads(run) and "expandable_segments:True" in run.variables.get(_ALLOCATOR, ""):
        message = (
            f"{key} turns expandable segments on, and slime then fails to hand the GPUs between training and "
            f"generation. Use {key}=expandable_segments:False."
        )
        yield error("conflict", message, key)


def _size(run: Run, kind: str) -> tuple[str, int]:
    """One of SGLang's own parallel sizes, and the key that gives it under either of its names."""
    for name in (f"sglang-{kind}-size", f"sglang-{_LONG_NAMES[kind]}-parallel-size"):
        if type(size := run.native_args.get(name)) is int and size > 1:
            return key_of(name), size
    return key_of(f"sglang-{kind}-size"), 1


def _whole_nodes(run: Run) -> Iterator[Finding]:
    # ray/rollout.py takes an engine's node from its rank: https://github.com/THUDM/slime/pull/2373
    hardware, separate, per_node = run.hardware, run.rollout.separate_gpus, run.hardware.gpus_per_node
    if hardware.nodes > 1 and separate % per_node:
        whole = min(math.ceil(separate / per_node), hardware.nodes - 1) * per_node
        message = (
            f"rollout.separate_gpus={separate} splits a node of {per_node} between training and generation. On "
            f"several nodes slime then looks for engines on the wrong host. Try rollout.separate_gpus={whole}."
        )
        yield error("layout-not-divisible", message, "rollout.separate_gpus", "hardware.gpus_per_node")


def _engine_size(run: Run) -> Iterator[Finding]:
    # ray/rollout.py rounds the number of engines down.
    gpus, per_node, wanted = run.generating_gpus, run.hardware.gpus_per_node, run.rollout.engine_gpus
    # SGLang's own data or pipeline parallelism changes how an engine's GPUs share the heads.
    shape = run.model.architecture if all(_size(run, kind)[1] == 1 for kind in ("dp", "pp")) else None
    heads, kv_heads = (shape.attention_heads, shape.kv_heads) if shape else (0, 0)

    def fits(size: int) -> bool:
        tiles_nodes = run.hardware.nodes == 1 or per_node % size == 0 or size % per_node == 0
        # As in SGLang's attention layers, such as Qwen2Attention.
        splits_heads = heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)
        return tiles_nodes and gpus % size == 0 and splits_heads

    if not fits(wanted):
        also = f", split the model's {heads} heads and {kv_heads} key and value heads" if heads else ""
        nearest = max(filter(fits, range(1, min(wanted, gpus) + 1)))
        message = (
            f"rollout.engine_gpus={wanted} must divide the {count(gpus, 'GPU')} that generate{also}, and fill nodes "
            f"of {per_node} evenly; slime would leave GPUs idle or fail. Try rollout.engine_gpus={nearest}."
        )
        yield error("layout-not-divisible", message, "rollout.engine_gpus", "rollout.separate_gpus")


def _inner_parallelism(run: Run) -> Iterator[Finding]:
    # validate_args in slime's sglang_utils/arguments.py, and SGLang's ServerArgs.
    room = run.rollout.engine_gpus
    for kind in ("pp", "dp", "ep"):
        key, size = _size(run, kind)
        if room % size:
            message = (
                f"{key}={size} must divide the {count(room, 'GPU')} that rollout.engine_gpus="
                f"{run.rollout.engine_gpus} gives each stage of an engine. Try {key}={math.gcd(room, size)}."
            )
            yield error("layout-not-divisible", message, key, "rollout.engine_gpus")
        elif kind == "pp":
            room //= size
        elif kind == "dp" and size > 1 and not run.native_args.get("sglang-enable-dp-attention"):
            switch = key_of("sglang-enable-dp-attention")
            message = f"slime allows {key}={size} only for attention. Add {switch}=true or {removal(key)}."
            yield error("conflict", message, key, switch)


def _offloading(run: Run) -> Iterator[Finding]:
    for name in ("offload-train", "offload-rollout"):
        is_turned_off = run.native_args.get(f"no-{name}")
        if run.native_args.get(name) is False and not run.rollout.separate_gpus and not is_turned_off:
            message = (
                f"{key_of(name)}=false only leaves the flag out, and slime turns it on where the same GPUs train and "
                f"generate. Write {key_of(f'no-{name}')}=true."
            )
            yield warning("no-effect", message, key_of(name))
