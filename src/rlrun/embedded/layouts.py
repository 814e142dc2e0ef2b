"""The two ways to put samples through a model: padded rows, which suit any, or one trie, which is faster."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import GenerationConfig

from rlrun.backends.embedded.batches import Batches
from rlrun.embedded.attention import logits_at, logits_with
from rlrun.embedded.decoding import Decoder, Memory
from rlrun.embedded.samples import Sample, Sampler, entropy_of, log_probs_at
from rlrun.embedded.trie import Trie, TrieAttention, tries_within


class PaddedLayout:
    """Runs a model with one padded row for each sample."""

    def __init__(self, model: Any, batches: Batches) -> None:
        self.model, self.batches = model, batches

    def packs(self, samples: Sequence[Sample]) -> Iterator[Sequence[Sample]]:
        """Split samples, in order, into packs that are small enough for one forward and backward pass."""
        return _rows_within(samples, self.batches.pack_tokens, self.batches.pack_samples or len(samples))

    def log_probs(self, pack: Sequence[Sample], temperature: float) -> Tensor:
        """Compute the log-probability of every response token of a pack, one sample after another."""
        return self.score(pack, temperature, with_entropies=False)[0]

    def score(
        self, pack: Sequence[Sample], temperature: float, *, with_entropies: bool
    ) -> tuple[Tensor, Tensor | None]:
        logits, rows = self._response_logits(pack)
        tokens = torch.tensor([token for sample in pack for token in sample.response], device=logits.device)
        index = torch.tensor(rows, device=logits.device)
        places = index * logits.shape[-1] + tokens
        if not with_entropies:
            return log_probs_at(logits, places, temperature), None
        table = (logits.float() / temperature).log_softmax(dim=-1)
        return table.flatten().gather(0, places), entropy_of(table, table.exp()).gather(0, index)

    def generate(self, samples: Sequence[Sample], sampler: Sampler, memories: Sequence[Memory] = ()) -> None:
        """Draw each sample's response. Padded rows keep no memories: an episode is read anew at each turn."""
        for batch in _rows_within(samples, self.batches.cache_tokens, self.batches.rows):
            self._generate_rows(batch, sampler)

    def _response_logits(self, pack: Sequence[Sample]) -> tuple[Tensor, list[int]]:
        """Return rows of logits, and the row that predicts each response token."""
        # Padding on the right comes after every real token, so no causal model can see it.
        width = max(len(sample.inputs) for sample in pack)
        padded = [sample.inputs + [0] * (width - len(sample.inputs)) for sample in pack]
        first = min(len(sample.prompt) for sample in pack) - 1
        input_ids = torch.tensor(padded, device=self.model.device)
        inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        logits = logits_at(self.model, range(first, width), **inputs)
        rows = [
            number * (width - first) + position - first
            for number, sample in enumerate(pack)
            for position in sample.predicting
        ]
        return logits.flatten(0, 1), rows

    def _generate_rows(self, batch: Sequence[Sample], sampler: Sampler) -> None:
        """Generate with transformers' loop, which knows each model's cache, while the sampler picks the tokens."""

        def force_drawn_tokens(_: Tensor, logits: Tensor) -> Tensor:
            if rows := [row for row, sample in enumerate(batch) if not sampler.is_finished(sample)]:
                sampler.extend([batch[row] for row in rows], logits, rows)
            drawn = torch.tensor([sample.response[-1:] for sample in batch], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter_(1, drawn, 0.0)

        def finished(input_ids: Tensor, *_: object, **__: object) -> Tensor:
            return torch.tensor([sampler.is_finished(sample) for sample in batch], device=input_ids.device)

        width = max(len(sample.prompt) for sample in batch)
        input_ids = [[0] * (width - len(sample.prompt)) + list(sample.prompt) for sample in batch]
        mask = [[0] * (width - len(sample.prompt)) + [1] * len(sample.prompt) for sample in batch]
        # The model's own settings, a repetition penalty for one, would change the distribution.
        original = self.model.generation_config
        longest = max(sample.max_tokens for sample in batch)
        self.model.generation_config = GenerationConfig(max_new_tokens=longest, pad_token_id=0)
        try:
            self.model.generate(
                input_ids=torch.tensor(input_ids, device=self.model.device),
                attention_mask=torch.tensor(mask, device=self.model.device),
                logits_processor=[force_drawn_tokens],
                stopping_criteria=[finished],
            )
        finally:
            self.model.generation_config = original


class TrieLayout(PaddedLayout):
    """Runs a model with one trie for each pack, so that each distinct prefix is computed once."""

    def packs(self, samples: Sequence[Sample]) -> Iterator[Sequence[Sample]]:
        room = self.batches.trie_tokens(max((len(sample.prompt) for sample in samples), default=0))
        return tries_within(samples, lambda sample: sample.inputs, room, self.batches.pack_samples or len(samples))

    def generate(self, samples: Sequence[Sample], sampler: Sampler, memories: Sequence[Memory] = ()) -> None:
        Decoder(self.model, self.batches, sampler).generate(samples, memories)

    def _response_logits(self, pack: Sequence[Sample]) -> tuple[Tensor, list[int]]:
        trie = Trie()
        paths = [trie.add(sample.inputs) for sample in pack]
        nodes = [path[at] for sample, path in zip(pack, paths, strict=True) for at in sample.predicting]
        return logits_with(TrieAttention(trie, self.model.device), self.model, trie.tokens, trie.depths, nodes)


def can_share_prefixes(model: Any) -> bool:
    """Test whether this model gives the same log-probabilities for a trie as for padded rows."""
    config = model.config.get_text_config()
    # A window counts places in the input, not positions, and only shows on inputs longer than the trial's.
    layer_types = getattr(config, "layer_types", None)
    windowed = set(layer_types) != {"full_attention"} if layer_types else getattr(config, "sliding_window", None)
    if windowed or hasattr(config, "keep_window_size") or config._attn_implementation != "sdpa":
        return False
    trial = [Sample([1, 2, 3], 3, [0.1] * 3), Sample([1, 2, 3], 2, [0.9] * 2), Sample([5, 2], 3, [0.5] * 3)]
    with torch.no_grad(), _InFp32():
        try:
            TrieLayout(model, Batches()).generate(trial, Sampler(frozenset()))
            scored = TrieLayout(model, Batches()).log_probs(trial, 1.0).cpu()
        except Exception:  # Models refuse such inputs in too many ways to list.
            return False
        expected = PaddedLayout(model, Batches()).log_probs(trial, 1.0).cpu()
    sampled = torch.tensor([log_prob for sample in trial for log_prob in sample.log_probs])
    return all(torch.allclose(found, expected, atol=1e-3, rtol=0) for found in (sampled, scored))


class _InFp32(TorchFunctionMode):
    """A mode that upcasts bf16 weights one at a time, as used. In bf16, rounding looks as large as a wrong mask."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__get__", "is_floating_point"):  # These read no numbers.
            return func(*args)
        return func(*map(_upcast, args), **{name: _upcast(value) for name, value in (kwargs or {}).items()})


def _rows_within(samples: Sequence[Sample], tokens: int, rows: int) -> Iterator[Sequence[Sample]]:
    batch: list[Sample] = []
    width = 0
    for sample in samples:
        length = len(sample.inputs) + (0 if sample.response else sample.max_tokens)
        if batch and (len(batch) == rows or (len(batch) + 1) * max(width, length) > tokens):
            yield batch
            batch, width = [], 0
        batch.append(sample)
        width = max(width, length)
    if batch:
        yield batch


def _upcast(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.dtype == torch.bfloat16 else value
