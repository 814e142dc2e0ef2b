"""Many sequences as one, with each distinct prefix held once, and attention that skips most of what the mask hides.

A group's samples share their prompt, and often a system turn and their first tokens too. Laid out as
a trie, in which a token attends to its ancestors and its position is its depth, a stock transformer
computes every shared token once and gives each the logits that it would have had alone.

Neighbouring nodes have nearly the same ancestors. So queries are taken in blocks, and a block is scored against
only the keys that one of its queries sees: its prompt and a few responses, not the whole pack.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

ROOT = -1
BLOCK_QUERIES = (64, 4)
"""Large blocks suit whole responses. Small ones suit decoding, where each query is of another response."""
COPY_COST = 4
"""The cost of gathering a key and its value for a block, in attention scores."""
MAX_SCORES = 2**19
"""For one head. Scores are kept for the backward pass, so larger inputs use torch's kernel, which keeps none."""


class Trie:
    """A prefix tree of tokens, whose nodes are numbered in the order in which they were added."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._parents: list[int] = []
        self._depths: list[int] = []
        self._nodes: dict[tuple[int, int], int] = {}
        self._last_visible = np.zeros((0, 0), dtype=bool)
        self._fed = 0

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int:
        """Return the node of `token` under `parent`, adding it if it is new."""
        node = self._nodes.setdefault((parent, token), len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self._parents.append(parent)
            self._depths.append(0 if parent == ROOT else self._depths[parent] + 1)
        return node

    def add(self, sequence: Iterable[int]) -> list[int]:
        """Add a sequence, and return the node of each of its tokens."""
        return list(accumulate(sequence, self.child, initial=ROOT))[1:]

    def new_tokens(self, sequence: Sequence[int]) -> int:
        """Count the nodes that adding a sequence would create."""
        node = ROOT
        for shared, token in enumerate(sequence):
            if (node, token) not in self._nodes:
                return len(sequence) - shared
            node = self._nodes[node, token]
        return 0

    def feed(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """Build model inputs for the nodes added since the last call. No parent may be older than that call's nodes."""
        first, size = self._fed, len(self)
        visible = np.zeros((size - first, size), dtype=bool)
        for row, parent in enumerate(self._parents[first:]):
            if parent >= first:
                visible[row] = visible[parent - first]
            elif parent != ROOT:
                visible[row, :first] = self._last_visible[parent - first]
            visible[row, first + row] = True
        self._fed, self._last_visible = size, visible
        # A later token must get a node of its own even if it matches a longer prompt: those logits are gone.
        self._nodes.clear()
        hidden = torch.from_numpy(~visible).to(device)
        mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, torch.finfo(dtype).min)
        return {
            "input_ids": torch.tensor([self.tokens[first:]], device=device),
            "position_ids": torch.tensor([self._depths[first:]], device=device),
            "attention_mask": mask[None, None],
        }


class Blocks:
    """The keys that each block of queries needs. All layers of a pass share one."""

    def __init__(self, mask: Tensor, size: int) -> None:
        """Split the queries into blocks of `size`. `mask` is [query, key], and 0 where the query sees the key."""
        self._queries = len(mask)
        self._keys = None
        self._mask = mask[None]
        if self._queries > size:
            # Not the least number of the mask's type, which is -inf in bf16: a filler that sees no key would be NaN.
            hidden = torch.finfo(torch.bfloat16 if mask.dtype == torch.float32 else mask.dtype).min
            blocks = pad(mask, (0, 0, 0, -len(mask) % size), value=hidden).unflatten(0, (-1, size))
            needed = blocks.amax(dim=1) == 0
            # A block that needs fewer keys than the widest is filled up with ones that its mask hides.
            keys = needed.argsort(dim=1, descending=True, stable=True)[:, : needed.sum(dim=1).max()]
            self._keys, self._mask = keys.flatten(), blocks.take_along_dim(keys[:, None], dim=2)

    @property
    def scores(self) -> int:
        return self._mask.numel()

    @property
    def cost(self) -> int:
        return self.scores + (0 if self._keys is None else COPY_COST * len(self._keys))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        """Attend from [head, token, channel], where heads may share keys and values, to [token, head, channel]."""
        blocks, size, width = self._mask.shape
        query = query * scaling
        if self._keys is not None:
            query = pad(query, (0, 0, 0, blocks * size - self._queries))
            key, value = key.index_select(1, self._keys), value.index_select(1, self._keys)
        # The heads that share keys become more rows of one matmul: [shared head, block, row, channel].
        query = query.unflatten(0, (len(key), -1)).unflatten(2, (blocks, size)).transpose(1, 2)
        key, value = key.unflatten(1, (blocks, width)), value.unflatten(1, (blocks, width))
        scores = (query.flatten(2, 3) @ key.mT).unflatten(2, (-1, size))
        weights = (scores + self._mask[:, None].to(scores.dtype)).softmax(dim=-1)
        mixed: Tensor = (weights.flatten(2, 3) @ value).unflatten(2, (-1, size))
        return mixed.permute(1, 3, 0, 2, 4).reshape(blocks * size, -1, value.shape[-1])[: self._queries]


def in_blocks(mask: Tensor) -> dict[str, Blocks]:
    """Return the keyword for block attention, where that is faster. A model that drops the keyword uses the mask."""
    if mask.device.type != "cpu":
        return {}
    # A backward pass would keep the gathered keys, which are many where blocks are small.
    sizes = BLOCK_QUERIES[:1] if torch.is_grad_enabled() else BLOCK_QUERIES
    blocks = min((Blocks(mask[0, 0], size) for size in sizes), key=lambda blocks: blocks.cost)
    return {"trie_blocks": blocks} if blocks.scores <= MAX_SCORES else {}


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, trie_blocks: Blocks | None = None, **kwargs: Any
) -> Any:
    if trie_blocks is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    scaling = kwargs.get("scaling") or query.shape[-1] ** -0.5
    return trie_blocks.attend(query[0], key[0], value[0], scaling)[None], None


AttentionInterface.register("sdpa", _attention)
