"""The keys and values that decoding keeps, and attention over them.

A token sees two sequences: its prompt, which is stored once for a whole group, and what its own sample has added.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

ZEROED_AHEAD = 64


class Slots:
    """The states of several sequences, in a buffer that is allocated once and has no gaps between them.

    A sequence's states are [layer, head, token, channel], with a token's key and value side by side.
    """

    def __init__(self, max_sequences: int, max_tokens: int) -> None:
        self.max_sequences, self.max_tokens = max_sequences, max_tokens
        self.buffer = torch.empty(0)
        self.slot_of: dict[Hashable, int] = {}
        self._owners: list[Hashable] = []
        self._width = 0

    @property
    def free(self) -> int:
        return self.max_sequences - len(self._owners)

    def allocate(self, like: Tensor) -> None:
        """Make the buffer, once the first states have shown their shape."""
        if not self.buffer.numel():
            layers, heads, _, channels = like.shape
            self.buffer = like.new_empty(layers, self.max_sequences, heads, self.max_tokens, channels)

    def up_to(self, tokens: int) -> Tensor:
        """Return the first tokens of every slot."""
        # Attention reads past a short sequence's end, and a weight of 0 does not hide a NaN. What is never
        # reached is never zeroed, and so takes none of a CPU's memory.
        if tokens > self._width:
            self.buffer[:, :, :, self._width : tokens + ZEROED_AHEAD].zero_()
            self._width = tokens + ZEROED_AHEAD
        return self.buffer[:, :, :, :tokens]

    def states(self, owner: Hashable, tokens: int) -> Tensor:
        return self.up_to(tokens)[:, self.slot_of[owner]]

    def add(self, owner: Hashable, states: Tensor | None) -> None:
        self.slot_of[owner] = len(self._owners)
        self._owners.append(owner)
        if states is not None:
            self.states(owner, states.shape[2]).copy_(states)

    def remove(self, owner: Hashable, longest: int) -> None:
        """Move the last sequence, which has at most `longest` tokens, into this one's slot."""
        last = self._owners.pop()
        if last is not owner:
            self.states(owner, longest).copy_(self.states(last, longest))
            self._owners[self.slot_of[owner]] = last
            self.slot_of[last] = self.slot_of[owner]
        del self.slot_of[owner]


class Reading:
    """What the tokens of one pass see of some slots.

    The tokens that read one slot share a matmul. For that, rows in the order [token, head] are gathered into a grid
    of [slot, head, seat], with as many seats as the busiest slot has readers.
    """

    def __init__(self, slots: Slots, owners: Sequence[Hashable], visible: Sequence[int]) -> None:
        """Let each token see the first `visible` tokens of its owner's sequence."""
        device, heads, used = slots.buffer.device, slots.buffer.shape[2], len(slots.slot_of)
        self.width = max(visible)
        self.states = slots.up_to(self.width)[:, :used].flatten(1, 2)
        self.hidden = torch.arange(self.width, device=device) >= _column(visible, device)
        slot_of_token, next_seat = [slots.slot_of[owner] for owner in owners], [count() for _ in range(used)]
        seat_of_token = [next(next_seat[slot]) for slot in slot_of_token]
        seats, head = max(seat_of_token) + 1, torch.arange(heads, device=device)
        cells = (_column(slot_of_token, device) * heads + head) * seats + _column(seat_of_token, device)
        self._cell_of_row = cells.flatten()
        # An empty seat computes the first row again, and its result is not read.
        self._row_of_cell = cells.new_zeros(used * heads * seats)
        self._row_of_cell[self._cell_of_row] = torch.arange(cells.numel(), device=device)

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply rows of [token and head, query head, channel] by the matrix of their slot and head."""
        grid = rows.index_select(0, self._row_of_cell).view(matrices.shape[0], -1, rows.shape[2])
        return grid.bmm(matrices).view(-1, rows.shape[1], matrices.shape[2]).index_select(0, self._cell_of_row)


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
        token, slot, place = (_column(field, self._buffer.device) for field in zip(*writes, strict=True))
        head = torch.arange(heads, device=token.device)
        self._sources = (token * heads + head).flatten()
        self._targets = ((slot * heads + head) * slots.max_tokens + place).flatten()
        hidden = torch.cat([prompts.hidden, own.hidden], dim=1).repeat_interleave(heads, dim=0)
        self._mask = torch.where(hidden, -torch.inf, 0.0)[:, None]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        layer, (_, tokens, channels) = next(self._layers), query.shape
        new = torch.cat([key.transpose(0, 1), value.transpose(0, 1)], dim=2).flatten(0, 1)
        self._buffer[layer].flatten(0, 2).index_copy_(0, self._targets, new.index_select(0, self._sources))
        # In fp32, as inside torch's fused kernels, which cannot read two sequences.
        with torch.autocast(query.device.type, enabled=False):
            query = query.transpose(0, 1).reshape(len(new), -1, channels).float()
            parts = [(reading, reading.states[layer].float()) for reading in self._readings]
            scores = torch.cat([reading.times(query, states[..., :channels].mT) for reading, states in parts], dim=2)
            weights = self._mask.add(scores, alpha=scaling).softmax(dim=2).split([one.width for one, _ in parts], dim=2)
            shared, own = (
                reading.times(share, states[..., channels:])
                for (reading, states), share in zip(parts, weights, strict=True)
            )
        return shared.add_(own).view(tokens, -1, value.shape[2]).to(value.dtype)


def _column(numbers: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(numbers, device=device)[:, None]
