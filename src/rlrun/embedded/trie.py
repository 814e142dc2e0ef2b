"""Many sequences as one, with each distinct prefix held once.

A group's samples share their prompt, and often a system turn and their first tokens too. Laid out as
a trie, in which a token attends to its ancestors and its position is its depth, a stock transformer
computes every shared token once and gives each the logits that it would have had alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

ROOT = -1


class Trie:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._parents: list[int] = []
        self._depths: list[int] = []
        self._nodes: dict[tuple[int, int], int] = {}
        self._last_saw = np.zeros((0, 0), dtype=bool)
        self._fed = 0

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int:
        """The node of `token` under `parent`, added if it is new."""
        node = self._nodes.setdefault((parent, token), len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self._parents.append(parent)
            self._depths.append(0 if parent == ROOT else self._depths[parent] + 1)
        return node

    def add(self, sequence: Iterable[int]) -> list[int]:
        """The node of each token of a sequence."""
        node = ROOT
        return [node := self.child(node, token) for token in sequence]

    def new_tokens(self, sequence: Sequence[int]) -> int:
        """How many nodes adding a sequence would add."""
        node = ROOT
        for shared, token in enumerate(sequence):
            if (node, token) not in self._nodes:
                return len(sequence) - shared
            node = self._nodes[node, token]
        return 0

    def feed(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """A model's inputs for the nodes added since the last call, which may hang only from that call's nodes."""
        first, size = self._fed, len(self)
        sees = np.zeros((size - first, size), dtype=bool)
        for row, parent in enumerate(self._parents[first:]):
            if parent >= first:
                sees[row] = sees[parent - first]
            elif parent != ROOT:
                sees[row, :first] = self._last_saw[parent - first]
            sees[row, first + row] = True
        self._fed, self._last_saw = size, sees
        # A later token must get a node of its own even if it spells a longer prompt: those logits are gone.
        self._nodes.clear()
        hidden = torch.from_numpy(~sees).to(device)
        mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, torch.finfo(dtype).min)
        return {
            "input_ids": torch.tensor([self.tokens[first:]], device=device),
            "position_ids": torch.tensor([self._depths[first:]], device=device),
            "attention_mask": mask[None, None],
        }
