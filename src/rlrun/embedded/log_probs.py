"""The log-probabilities of chosen tokens, without a table of every token's.

In fp32 that table and its two gradients are the largest tensors of a pass. Here a few rows are upcast at a time.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

CPU_CHUNK, DEVICE_CHUNK = 2**18, 2**25
"""Logits upcast at once: what stays in a core's cache, and what keeps a GPU busy."""


def rows_at_once(logits: Tensor) -> int:
    return max((CPU_CHUNK if logits.is_cpu else DEVICE_CHUNK) // logits.shape[1], 1)


def log_probs_at(logits: Tensor, places: Tensor, temperature: float) -> Tensor:
    """Compute the log-probabilities at `places`, which index the flattened `logits` and may repeat."""
    distinct, index = places.unique(return_inverse=True)
    found: Tensor = _AtDistinctPlaces.apply(logits, distinct, temperature)  # type: ignore[no-untyped-call]
    # Unlike plain indexing, `gather` adds up a repeated index's gradients in a fixed order on a CPU.
    return found.gather(0, index)


class _AtDistinctPlaces(torch.autograd.Function):
    """A log-softmax and gather that upcasts only a chunk of rows at a time, in both passes."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, places: Tensor, temperature: float) -> Tensor:
        ctx.temperature = temperature
        chunks = logits.split(rows_at_once(logits))
        totals = torch.cat([(chunk.float() / temperature).logsumexp(dim=1) for chunk in chunks])
        log_probs = logits.flatten()[places].float() / temperature - totals[places // logits.shape[1]]
        ctx.save_for_backward(logits, places, log_probs)
        return log_probs

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        logits, places, log_probs = ctx.saved_tensors
        rows, incoming = places // logits.shape[1], incoming / ctx.temperature
        of_row = incoming.new_zeros(len(logits)).index_add_(0, rows, incoming)
        gradient = logits.new_empty(logits.shape)
        chunks = (whole.split(rows_at_once(logits)) for whole in (logits, -of_row[:, None], gradient))
        for chunk, weights, into in zip(*chunks, strict=True):
            into.copy_((chunk.float() / ctx.temperature).softmax(dim=1).mul_(weights))
        # A likely token's two terms nearly cancel, so they are subtracted before they are rounded.
        gradient.view(-1)[places] = (incoming - of_row[rows] * log_probs.exp()).to(logits.dtype)
        return gradient, None, None
