"""The keys and values that decoding keeps, and attention over them.

A token sees two sequences: its prompt, which is stored once for a whole group, and what its own sample has added.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor


class Slots:
    """The states of several sequences, in a buffer that is allocated once and has no gaps between them.

    A sequence's states are [layer, head, token, channel], with a token's key and value side by side.
    """

    def __init__(self, slots: int, tokens: int) -> None:
        self.slots, self.tokens = slots, tokens
        self.buffer = torch.empty(0)
        self.slot_of: dict[Hashable, int] = {}
        self._owners: list[Hashable] = []

    @property
    def free(self) -> int:
        return self.slots - len(self._owners)

    def allocate(self, like: Tensor) -> None:
        """Make the buffer, once the first states have shown their shape."""
        if not self.buffer.numel():
            layers, heads, _, channels = like.shape
            # Not `empty`: attention reads past a short sequence's end, and a weight of 0 does not hide a NaN.
            self.buffer = like.new_zeros(layers, self.slots, heads, self.tokens, channels)

    def add(self, owner: Hashable, states: Tensor | None) -> None:
        self.slot_of[owner] = len(self._owners)
        self._owners.append(owner)
        if states is not None:
            self.states(owner, states.shape[2]).copy_(states)

    def states(self, owner: Hashable, tokens: int) -> Tensor:
        return self.buffer[:, self.slot_of[owner], :, :tokens]

    def remove(self, owner: Hashable, longest: int) -> None:
        """Move the last sequence, which has at most `longest` tokens, into this one's slot."""
        last = self._owners.pop()
        if last is not owner:
            self.states(owner, longest).copy_(self.states(last, longest))
            self._owners[self.slot_of[owner]] = last
            self.slot_of[last] = self.slot_of[owner]
        del self.slot_of[owner]


class Reading:
    """What the tokens of one pass see of some slots. Those that read the same slot share one matmul."""

    def __init__(self, slots: Slots, owners: Sequence[Hashable], visible: Sequence[int]) -> None:
        """Let each token see the first `visible` tokens of its owner's sequence."""
        device, heads = slots.buffer.device, slots.buffer.shape[2]
        taken = [count() for _ in slots.slot_of]
        seats = [(slot, next(taken[slot])) for slot in map(slots.slot_of.__getitem__, owners)]
        slot, seat = torch.tensor(seats, device=device).T[:, :, None]
        self.width, most = max(visible), 1 + max(seat for _, seat in seats)
        self.buffer = slots.buffer[:, : len(taken), :, : self.width].flatten(1, 2)
        self.hidden = torch.arange(self.width, device=device) >= torch.tensor(visible, device=device)[:, None]
        self._seats = ((slot * heads + torch.arange(heads, device=device)) * most + seat).flatten()
        # An empty seat computes the first token again, and its result is not read.
        self._tokens = self._seats.new_zeros(len(taken) * heads * most)
        self._tokens[self._seats] = torch.arange(len(self._seats), device=device)

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply rows of [token and head, query head, channel] by the matrix of their slot and head."""
        seated = rows.index_select(0, self._tokens).view(matrices.shape[0], -1, rows.shape[2])
        return seated.bmm(matrices).view(-1, rows.shape[1], matrices.shape[2]).index_select(0, self._seats)


class Write(NamedTuple):
    """Where the states of one of a pass's tokens go."""

    token: int
    slot: int
    place: int


class CachedAttention:
    """The attention of one decoding pass: each layer stores its new states, and then reads the prompts' and its own."""

    def __init__(self, prompts: Reading, own: Reading, slots: Slots, writes: Sequence[Write]) -> None:
        self._readings, self._buffer, self._layers = (prompts, own), slots.buffer, count()
        heads = self._buffer.shape[2]
        token, slot, place = torch.tensor(writes, device=self._buffer.device).T[:, :, None]
        head = torch.arange(heads, device=token.device)
        self._sources = (token * heads + head).flatten()
        self._targets = ((slot * heads + head) * slots.tokens + place).flatten()
        hidden = torch.cat([prompts.hidden, own.hidden], dim=1).repeat_interleave(heads, dim=0)
        self._mask = torch.where(hidden, -torch.inf, 0.0)[:, None]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        layer, (_, tokens, channels) = next(self._layers), query.shape
        new = torch.cat([key.transpose(0, 1), value.transpose(0, 1)], dim=2).flatten(0, 1)
        self._buffer[layer].flatten(0, 2).index_copy_(0, self._targets, new.index_select(0, self._sources))
        # In fp32, as in torch's own kernels: some models' scores are too large for bf16's eight bits.
        with torch.autocast(query.device.type, enabled=False):
            query = query.transpose(0, 1).reshape(len(new), -1, channels).float()
            parts = [(reading, reading.buffer[layer].float()) for reading in self._readings]
            scores = torch.cat([reading.times(query, states[..., :channels].mT) for reading, states in parts], dim=2)
            weights = self._mask.add(scores, alpha=scaling).softmax(dim=2).split([one.width for one, _ in parts], dim=2)
            shared, own = (
                reading.times(share, states[..., channels:])
                for (reading, states), share in zip(parts, weights, strict=True)
            )
        return shared.add_(own).view(tokens, -1, value.shape[2]).to(value.dtype)
