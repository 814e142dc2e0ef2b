"""How the engine divides its buffer on each GPU: the arithmetic of DynamicInferenceContext."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rlrun.backends.mcore.checks import MAMBA_GROUPS
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, warning
from rlrun.memory.usage import BF16, FP32, GIB, native_count

SIZE = "inference-dynamic-batching-buffer-size-gb"
REQUESTS = "inference-dynamic-batching-max-requests"
_RATIO = "inference-dynamic-batching-mamba-memory-ratio"
_USUAL_GIB, _USUAL_BLOCK_TOKENS, _USUAL_STEP_TOKENS, _USUAL_STATE_DIM = 40, 256, 16_384, 128
_REQUEST_UNIT, _CONVOLUTION_WIDTH = 4, 4
_LEAST_SHARE_OF_KEYS = 1 / 8


def buffer_bytes(run: Run) -> int:
    size = run.native_args.get(SIZE)
    return int(GIB * (size if isinstance(size, int | float) and 0 < size < GIB else _USUAL_GIB))


@dataclass(frozen=True)
class Cache:
    """One GPU's buffer for keys, values and Mamba states. Sizes are in bytes."""

    buffer: int
    block: int
    state: int
    """The Mamba state of one request."""
    sample_blocks: int
    tensor: int
    step_tokens: int
    """Of one forward pass. The engine refuses more requests than this."""
    mamba_ratio: float | None

    @classmethod
    def of(cls, run: Run, tensor: int, length: int | None) -> Cache | None:
        """Size the buffer of an engine whose layers are split over `tensor` GPUs, for samples of `length` tokens."""
        shape, native = run.model.architecture, run.native_args
        if shape is None or length is None:
            return None
        stages = native_count(run, "rl-inference-pipeline-model-parallel-size") or run.model.parallel.pipeline
        pattern = shape.layer_pattern or ""
        attention = math.ceil((pattern.count("*") if pattern else shape.layers) / stages)
        if not attention:
            return None
        tokens = native_count(run, "inference-dynamic-batching-block-size") or _USUAL_BLOCK_TOKENS
        inner, width = 2 * shape.hidden_size, shape.mamba_state_dim or _USUAL_STATE_DIM
        numbers = {"conv": (inner + 2 * MAMBA_GROUPS * width) * _CONVOLUTION_WIDTH, "ssm": inner * width}
        layer = sum(
            count * (FP32 if native.get(f"mamba-inference-{kind}-states-dtype") == "fp32" else BF16)
            for kind, count in numbers.items()
        )
        ratio = native.get(_RATIO)
        return cls(
            buffer=buffer_bytes(run),
            block=BF16 * 2 * attention * tokens * max(shape.kv_heads // tensor, 1) * shape.head_dim,
            state=math.ceil(pattern.count("M") / stages) * layer // tensor,
            sample_blocks=math.ceil(length / tokens),
            tensor=tensor,
            step_tokens=native_count(run, "inference-dynamic-batching-max-tokens") or _USUAL_STEP_TOKENS,
            mamba_ratio=ratio if isinstance(ratio, float) and 0 < ratio < 1 else None,
        )

    @property
    def unit(self) -> int:
        return math.lcm(self.tensor, _REQUEST_UNIT)

    def blocks(self, requests: int | None) -> int:
        """Count the blocks, less the engine's dummy. Without a number of requests, each has a Mamba state."""
        if self.mamba_ratio:
            return int(self.buffer * (1 - self.mamba_ratio)) // self.block - 1
        if requests:
            return (self.buffer - requests * self.state) // self.block - 1
        return self.buffer // (self.block + self.state) - 1

    def fitting_requests(self) -> int:
        """Count the requests that fit at full length or, for a model without states, with a block each."""
        each = self.state + self.sample_blocks * self.block if self.state else self.block
        return max(min((self.buffer - self.block) // each, self.step_tokens) // self.unit, 1) * self.unit

    def default_requests(self) -> int | None:
        """Choose the number of requests, or None where the engine's own choice will do."""
        is_right = self.mamba_ratio or (not self.state and self.unit <= self.blocks(None) <= self.step_tokens)
        return None if is_right else self.fitting_requests()


def check(run: Run, cache: Cache) -> Iterator[Finding]:
    size, limit = (f"native.megatron.{name}" for name in (SIZE, REQUESTS))
    requests = native_count(run, REQUESTS) if REQUESTS in run.native_args else cache.default_requests()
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
