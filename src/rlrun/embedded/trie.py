"""Many sequences as one, with each distinct prefix held once.

A group's samples share their prompt, and often a system turn and their first tokens too. Laid out as
a trie, in which a token attends to its ancestors and its position is its depth, a stock transformer
computes every shared token once and gives each the logits that it would have had alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

ROOT = -1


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
