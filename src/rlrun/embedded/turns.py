"""Generating one turn of many episodes. Each keeps its keys and values, so that a turn reads only what is new."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from rlrun.backends.embedded.options import DECODE_ROWS, DECODE_TOKENS_PER_PACK_TOKEN
from rlrun.embedded.layouts import PaddedLayout, rows_within
from rlrun.embedded.samples import Sample, Sampler


@dataclass
class Memory:
    """The keys and values of the tokens that an episode's model has read."""

    states: Tensor | None = None
    """[token, layer, key or value, head, channel]"""

    def __len__(self) -> int:
        return 0 if self.states is None else len(self.states)


def generate_turns(
    layout: PaddedLayout, samples: Sequence[Sample], memories: Sequence[Memory], sampler: Sampler
) -> None:
    """Each sample's prompt is its episode so far. Memories hold as many tokens as one batch; the others read anew."""
    room, first = DECODE_TOKENS_PER_PACK_TOKEN * layout.pack_tokens, 0
    for batch in rows_within(samples, room, DECODE_ROWS):
        own, first = memories[first : first + len(batch)], first + len(batch)
        _generate(layout, batch, own, sampler)
        excess = sum(map(len, memories)) - room
        for memory in reversed(own):
            if excess > 0:
                excess, memory.states = excess - len(memory), None


def _generate(layout: PaddedLayout, batch: Sequence[Sample], memories: Sequence[Memory], sampler: Sampler) -> None:
    """A row is its memory, a gap, and its new tokens, so that all rows end together."""
    model, device = layout.model, layout.model.device
    known = torch.tensor([len(memory) for memory in memories], device=device)
    new = [torch.tensor(one.prompt[len(memory) :], device=device) for one, memory in zip(batch, memories, strict=True)]
    tokens = pad_sequence(new, batch_first=True, padding_value=-1, padding_side="left")
    mask = torch.cat([torch.arange(int(known.max()), device=device) < known[:, None], tokens >= 0], dim=1)
    cache, rows = _cache_of(model, memories), list(zip(batch, memories, strict=True))
    while rows:
        width = tokens.shape[1]
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(dim=1)[:, -width:] - 1).clamp(min=0)}
        logits = layout.forward([width - 1], input_ids=tokens.clamp(min=0), **inputs, **layout.with_cache(cache))
        sampler.extend([sample for sample, _ in rows], logits[:, 0], range(len(rows)))
        going_on = [at for at, (sample, _) in enumerate(rows) if not sampler.is_finished(sample)]
        if len(going_on) < len(rows):
            _remember(cache, mask, {at: memory for at, (_, memory) in enumerate(rows) if at not in going_on})
            kept = torch.tensor(going_on, dtype=torch.long, device=device)
            cache.batch_select_indices(kept)
            rows, mask = [rows[at] for at in going_on], mask[kept]
        tokens = torch.tensor([sample.response[-1:] for sample, _ in rows], device=device)
        mask = torch.cat([mask, mask.new_ones(len(rows), 1)], dim=1)


def _cache_of(model: Any, memories: Sequence[Memory]) -> Any:
    cache = DynamicCache(config=model.config)
    if some := [memory.states for memory in memories if memory.states is not None]:
        rows = [some[0][:0] if memory.states is None else memory.states for memory in memories]
        for layer, (keys, values) in enumerate(pad_sequence(rows, batch_first=True).permute(2, 3, 0, 4, 1, 5)):
            cache.update(keys, values, layer)
    for memory in memories:
        memory.states = None
    return cache


def _remember(cache: Any, mask: Tensor, finished: dict[int, Memory]) -> None:
    if len({part.shape for layer in cache.layers for part in (layer.keys, layer.values)}) > 1:
        return  # As with latent attention. Such a model reads its episode anew.
    rows = list(finished)
    layers = [torch.stack([layer.keys[rows], layer.values[rows].to(layer.keys.dtype)]) for layer in cache.layers]
    states = torch.stack(layers).permute(2, 4, 0, 1, 3, 5)
    for row, own in zip(rows, states, strict=True):
        finished[row].states = own[mask[row]]
