"""Sampling with continuous batching: a finished sample leaves the batch, and a waiting one takes its slot.

Each distinct prompt is read and stored once, and samples that have been the same so far are computed once.
An episode keeps its states between turns, so that a turn reads only what is new.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from rlrun.backends.embedded.batches import Batches
from rlrun.embedded.attention import logits_with
from rlrun.embedded.cache import CachedAttention, Reading, Slots, Write
from rlrun.embedded.samples import Sample, Sampler
from rlrun.embedded.trie import Trie, TrieAttention, tries_within

REFILL_SHARE = 0.25
"""Reading new prompts takes a pass of its own, so it waits until this share of the rows is free."""
FULL_PASS_CONTEXT = 2048
"""A pass holds a score for each of its tokens and each that they see, so beyond this context it reads fewer."""


@dataclass(eq=False)
class Prefix:
    """The tokens that a group's samples start with."""

    tokens: tuple[int, ...]
    states: Tensor | None = None


@dataclass
class Memory:
    """The states of the tokens that an episode's model has read."""

    prefix: Prefix | None = None
    own: Tensor | None = None


@dataclass(eq=False)
class _Row:
    sample: Sample
    memory: Memory | None
    prefix: Prefix
    stored: int
    """How many of its tokens after the prefix have been read."""
    history: Hashable
    """Equal for rows that have read the same tokens."""

    def unread(self, most: int) -> tuple[int, ...]:
        prompt, start = self.sample.prompt, len(self.prefix.tokens) + self.stored
        return (*prompt[start : start + most], *self.sample.response[max(start - len(prompt), 0) :])[:most]

    @property
    def has_read_all(self) -> bool:
        return len(self.prefix.tokens) + self.stored == len(self.sample.prompt) + len(self.sample.response)

    @property
    def longest_own(self) -> int:
        return len(self.sample.prompt) - len(self.prefix.tokens) + self.sample.max_tokens


_Groups = dict[Prefix, list[_Row]]


@dataclass
class _Pass:
    """The tokens of one decoding pass. Rows that have read the same, and go on alike, share theirs."""

    tokens: list[int] = field(default_factory=list)
    readers: list[_Row] = field(default_factory=list)
    """For each token, a row that it belongs to."""
    places: list[int] = field(default_factory=list)
    """For each token, its place after the prefix."""
    writes: list[Write] = field(default_factory=list)
    due: dict[_Row, int] = field(default_factory=dict)
    """The rows that draw after this pass, and the token whose logits each draws from."""
    _seen: dict[Hashable, tuple[int, object]] = field(default_factory=dict)

    def add(self, row: _Row, slot: int, most: int) -> None:
        new = row.unread(most)
        if (key := (row.history, new)) not in self._seen:
            self._seen[key] = len(self.tokens), object()
            self.tokens += new
            self.readers += [row] * len(new)
            self.places += range(row.stored, row.stored + len(new))
        first, row.history = self._seen[key]
        self.writes += [Write(first + at, slot, row.stored + at) for at in range(len(new))]
        row.stored += len(new)
        if row.has_read_all:
            self.due[row] = first + len(new) - 1


class Decoder:
    """Generates responses from one model."""

    def __init__(self, model: Any, batches: Batches, sampler: Sampler) -> None:
        self._model, self._batches, self._sampler = model, batches, sampler
        self._running: list[_Row] = []
        self._remembered_prefixes: set[Prefix] = set()
        self._room_to_remember = batches.cache_tokens

    def generate(self, samples: Sequence[Sample], memories: Sequence[Memory] = ()) -> None:
        """Draw each sample's response. With memories, each sample's prompt is its episode so far."""
        for groups in _by_length(_grouped(samples, memories), self._batches):
            self._groups, self._waiting = groups, deque(row for rows in groups.values() for row in rows)
            shared, own = max(len(prefix.tokens) for prefix in groups), max(row.longest_own for row in self._waiting)
            prefixes, rows = self._batches.slots(len(groups), len(self._waiting), shared, own)
            self._prefixes, self._own = Slots(prefixes, shared), Slots(rows, own)
            while self._waiting or self._running:
                if not self._admit():
                    self._step()
                for row in [row for row in self._running if self._sampler.is_finished(row.sample)]:
                    self._retire(row)

    def _admit(self) -> bool:
        """Give the free slots to waiting samples, and tell whether there were any."""
        admitted, new = list[_Row](), list[Prefix]()
        is_worth_a_pass = self._own.free >= min(REFILL_SHARE * self._own.max_sequences, len(self._waiting))
        while self._waiting and len(admitted) < self._own.free:
            prefix = self._waiting[0].prefix
            if prefix not in self._prefixes.slot_of and prefix not in new:
                if len(new) == self._prefixes.free or not is_worth_a_pass:
                    break
                new.append(prefix)
            admitted.append(self._waiting.popleft())
        for prefix in new:
            if prefix.states is not None:
                self._load(prefix, prefix.states)
        unread = [prefix for prefix in new if prefix.states is None]
        room = self._batches.trie_tokens(self._prefixes.max_tokens)
        for batch in tries_within(unread, lambda prefix: prefix.tokens, room, len(unread)):
            self._read(batch)
        for row in admitted:
            self._own.add(row, row.memory.own if row.memory else None)
            if row.memory:
                row.memory.prefix = row.memory.own = None
        self._running += admitted
        return bool(admitted)

    def _read(self, prefixes: Sequence[Prefix]) -> None:
        """Read whole prompts in one trie, and draw the first token of all their samples."""
        trie, layers = Trie(), []
        paths = [trie.add(prefix.tokens) for prefix in prefixes]
        attention = TrieAttention(trie, self._model.device)

        def attend(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
            layers.append(torch.cat([key, value], dim=2))
            return attention(query, key, value, scaling)

        due = {row: path[-1] for prefix, path in zip(prefixes, paths, strict=True) for row in self._groups[prefix]}
        logits, rows = logits_with(attend, self._model, trie.tokens, trie.depths, list(due.values()))
        self._sampler.extend([row.sample for row in due], logits, rows)
        states = torch.stack(layers)
        for prefix, path in zip(prefixes, paths, strict=True):
            self._load(prefix, states.index_select(2, torch.tensor(path, device=states.device)))

    def _load(self, prefix: Prefix, states: Tensor) -> None:
        self._prefixes.allocate(like=states)
        self._own.allocate(like=states)
        self._prefixes.add(prefix, states)

    def _step(self) -> None:
        """Read each row's newest token, or a part of its observation, and draw the next token where that is due."""
        context = self._prefixes.max_tokens + max(row.stored for row in self._running)
        room = self._batches.pack_tokens * FULL_PASS_CONTEXT // max(context, FULL_PASS_CONTEXT)
        one = _Pass()
        for row in self._running:
            one.add(row, self._own.slot_of[row], most=max(room // len(self._running), 1))

        starts = [len(row.prefix.tokens) for row in one.readers]
        prompts = Reading(self._prefixes, [row.prefix for row in one.readers], starts)
        own = Reading(self._own, one.readers, [place + 1 for place in one.places])
        attention = CachedAttention(prompts, own, self._own, one.writes)
        positions = [start + place for start, place in zip(starts, one.places, strict=True)]
        logits, rows = logits_with(attention, self._model, one.tokens, positions, list(one.due.values()))
        self._sampler.extend([row.sample for row in one.due], logits, rows)

    def _retire(self, row: _Row) -> None:
        if row.memory:
            self._remember(row, row.memory)
        self._running.remove(row)
        self._own.remove(row, max((other.stored for other in self._running), default=0))
        self._groups[row.prefix].remove(row)
        if not self._groups[row.prefix]:
            self._prefixes.remove(row.prefix, self._prefixes.max_tokens)

    def _remember(self, row: _Row, memory: Memory) -> None:
        """Keep an episode's states for its next turn. Memories hold as much as one batch; the others read anew."""
        prefix = row.prefix
        tokens = row.stored + (0 if prefix in self._remembered_prefixes else len(prefix.tokens))
        if tokens <= self._room_to_remember:
            self._room_to_remember -= tokens
            self._remembered_prefixes.add(prefix)
            if prefix.states is None:
                prefix.states = self._prefixes.states(prefix, len(prefix.tokens)).clone()
            memory.prefix, memory.own = prefix, self._own.states(row, row.stored).clone()


def _grouped(samples: Sequence[Sample], memories: Sequence[Memory]) -> _Groups:
    groups: _Groups = {}
    fresh: dict[tuple[int, ...], Prefix] = {}
    for sample, memory in zip_longest(samples, memories):
        prompt = tuple(sample.prompt)
        if memory and memory.prefix and memory.own is not None:
            prefix, stored = memory.prefix, memory.own.shape[2]
        else:
            prefix, stored = fresh.setdefault(prompt, Prefix(prompt)), 0
        row = _Row(sample, memory, prefix, stored, history=prompt[: len(prefix.tokens) + stored])
        groups.setdefault(prefix, []).append(row)
    return groups


def _by_length(groups: _Groups, batches: Batches) -> Iterator[_Groups]:
    """Split off groups that are much longer than the rest. Slots are of one size, so they would leave room for few."""
    lengths = {prefix: len(prefix.tokens) + max(row.longest_own for row in rows) for prefix, rows in groups.items()}
    batch: _Groups = {}
    samples = shortest = 0
    for prefix in sorted(groups, key=lengths.__getitem__):
        samples += len(groups[prefix])
        is_crowded = min(samples, batches.rows) * lengths[prefix] > batches.cache_tokens
        if batch and is_crowded and lengths[prefix] > 2 * shortest:
            yield batch
            batch, samples = {}, len(groups[prefix])
        shortest = shortest if batch else lengths[prefix]
        batch[prefix] = groups[prefix]
    if batch:
        yield batch
