"""Many sequences as one, with each distinct prefix held once.

A group's samples share their prompt, and often a system turn and their first tokens too. Laid out as
a trie, in which a token attends to its ancestors and its position is its depth, a stock transformer
computes every shared token once and gives each the logits that it would have had alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

ROOT = -1
CPU_BLOCK, DEVICE_BLOCK = 128, 1024
"""The fewest queries of a block that are worth a call of their own."""
MAX_BLOCKS = 8
"""Each block's keys are a copy, which the backward pass keeps."""
MAX_SCORES = 2**20
"""For one head. On a CPU, plain matmuls are twice as fast as torch's kernel, but they keep their scores."""
KEY_ALIGNMENT = 16
"""CUDA's kernel copies a mask whose width is no multiple of this."""

Item = TypeVar("Item")


class Trie:
    """A prefix tree of tokens, whose nodes are numbered in the order in which they were added."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self._parents: list[int] = []
        self._nodes: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, sequence: Iterable[int]) -> list[int]:
        """Add a sequence, and return the node of each of its tokens."""
        return list(accumulate(sequence, self._child, initial=ROOT))[1:]

    def new_tokens(self, sequence: Sequence[int]) -> int:
        """Count the nodes that adding a sequence would create."""
        node = ROOT
        for shared, token in enumerate(sequence):
            if (node, token) not in self._nodes:
                return len(sequence) - shared
            node = self._nodes[node, token]
        return 0

    def spans(self) -> tuple[list[int], list[int]]:
        """Return where each node's subtree starts and ends in depth-first order. A node lies in its ancestors'."""
        sizes = dict.fromkeys(range(ROOT, len(self)), 1)
        for node in reversed(range(len(self))):
            sizes[self._parents[node]] += sizes[node]
        starts, next_child = [], {ROOT: 0}
        for node, parent in enumerate(self._parents):
            starts.append(next_child[parent])
            next_child[node] = next_child[parent] + 1
            next_child[parent] += sizes[node]
        return starts, [start + sizes[node] for node, start in enumerate(starts)]

    def _child(self, parent: int, token: int) -> int:
        node = self._nodes.setdefault((parent, token), len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self._parents.append(parent)
            self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
        return node


class TrieAttention:
    """Attention from each node to its ancestors.

    Neighbouring nodes have nearly the same ancestors. So queries are taken in blocks, and a block is scored against
    only the keys that one of its queries sees: its prompt and a few responses, not the whole trie.
    """

    def __init__(self, trie: Trie, device: torch.device) -> None:
        starts, ends = torch.tensor(trie.spans(), device=device)
        self._size = max(CPU_BLOCK if device.type == "cpu" else DEVICE_BLOCK, -(-len(trie) // MAX_BLOCKS))
        keys, self._masks = [], []
        for queries in starts[:, None].split(self._size):
            sees = (starts <= queries) & (queries < ends)
            seen = sees.any(dim=0).nonzero().flatten()
            filling = (0, -len(seen) % KEY_ALIGNMENT)
            keys.append(pad(seen, filling))
            self._masks.append(torch.where(pad(sees[:, seen], filling), 0.0, -torch.inf))
        self._keys, self._widths = torch.cat(keys), list(map(len, keys))
        is_small = device.type == "cpu" and self._size * len(self._keys) <= MAX_SCORES
        self._attend = _with_matmuls if is_small else _with_kernel

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        self._masks = [mask.to(query.dtype) for mask in self._masks]  # Once, so that all layers keep the same.
        # [key head, the query heads that share it, token, channel]
        queries = query.unflatten(0, (len(key), -1)).split(self._size, dim=2)
        keys, values = (states.index_select(1, self._keys).split(self._widths, dim=1) for states in (key, value))
        blocks = zip(queries, keys, values, self._masks, strict=True)
        return torch.cat([self._attend(*block, scaling).permute(2, 0, 1, 3) for block in blocks]).flatten(1, 2)


def _with_matmuls(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float) -> Tensor:
    _, heads, tokens, _ = query.shape
    scores = query.flatten(1, 2).bmm(key.mT).unflatten(1, (heads, tokens))
    weights: Tensor = mask.add(scores, alpha=scaling).softmax(dim=3)
    return weights.flatten(1, 2).bmm(value).view(len(key), heads, tokens, -1)


def _with_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float) -> Tensor:
    # Not `enable_gqa`: given that and a mask, CUDA keeps all the scores.
    key, value = (states[:, None].expand(-1, query.shape[1], -1, -1) for states in (key, value))
    return scaled_dot_product_attention(query, key, value, mask, scale=scaling)


def tries_within(
    items: Sequence[Item], tokens_of: Callable[[Item], Sequence[int]], room: int, most: int
) -> Iterator[Sequence[Item]]:
    """Split items, in order, into batches of at most `most`, whose trie has at most `room` nodes."""
    batch: list[Item] = []
    trie = Trie()
    for item in items:
        tokens = tokens_of(item)
        if batch and (len(batch) == most or len(trie) + trie.new_tokens(tokens) > room):
            yield batch
            batch, trie = [], Trie()
        batch.append(item)
        trie.add(tokens)
    if batch:
        yield batch
