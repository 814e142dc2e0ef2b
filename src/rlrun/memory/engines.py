"""The default memory use of FSDP and Megatron, the two training engines that the frameworks are built on."""

from __future__ import annotations

from rlrun.config.schema import Run
from rlrun.memory.usage import BF16, EVERYTHING, FP32, State, held


def fsdp(*, has_reference: bool, offloads_all: bool, shards: int | None, weight_bytes: int = FP32) -> State:
    """Describe FSDP: gradients and Adam's moments have the weights' type, and rank 0 loads the whole model."""
    return State(
        weights=weight_bytes,
        gradients=weight_bytes,
        optimizer=2 * weight_bytes,
        reference=BF16 if has_reference else 0,
        loading=weight_bytes,
        sharded=EVERYTHING,
        shards=shards,
        frees_gradients=True,
        offloaded=EVERYTHING if offloads_all else held(reference=True),
    )


def megatron(*, has_reference: bool, offloads_optimizer: bool, shards_optimizer: bool = True) -> State:
    """Describe Megatron: bf16 weights, fp32 gradients, and an fp32 copy of the weights beside Adam's moments."""
    return State(
        weights=BF16,
        gradients=FP32,
        optimizer=3 * FP32,
        reference=BF16 if has_reference else 0,
        sharded=held(optimizer=shards_optimizer),
        offloaded=held(reference=True, optimizer=offloads_optimizer),
    )


def whole_logit_bytes(run: Run) -> float:
    """Return the bytes of a bf16 logit and its gradient. An entropy adds an fp32 softmax and a product."""
    return 2 * BF16 + (2 * FP32 if run.algorithm.entropy_bonus else 0)


def split_logit_bytes(run: Run) -> float:
    """Return the bytes of an fp32 logit, its softmax and gradients (one more with an entropy), per tensor rank."""
    return (4 if run.algorithm.entropy_bonus else 3) * FP32 / run.model.parallel.tensor
