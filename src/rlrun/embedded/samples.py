"""Samples, how their tokens are drawn, and the log-probabilities of chosen tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

CPU_CHUNK, DEVICE_CHUNK = 2**18, 2**25
"""Logits upcast at once: what stays in a core's cache, and what keeps a GPU busy."""


@dataclass
class Sample:
    """A prompt, its response so far, and what training computes for it."""

    prompt: Sequence[int]
    max_tokens: int = 0
    uniforms: Sequence[float] = ()
    """A uniform number for each token to come, so that how samples are batched does not change them."""
    response: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """The log-probabilities of the response's tokens, under the policy that drew them."""
    entropies: list[float] = field(default_factory=list)
    reward: float = 0.0
    advantages: list[float] = field(default_factory=list)
    """One for each token of the response."""
    old_log_probs: list[float] = field(default_factory=list)
    """The log-probabilities before any update, as a training pass computes them."""
    reference_log_probs: list[float] = field(default_factory=list)
    observations: dict[int, Sequence[int]] = field(default_factory=dict)
    """An env's tokens, by the place in the response that they precede. Being no part of it, they have no loss."""

    @property
    def inputs(self) -> list[int]:
        """The tokens that the model reads: all but the response's last."""
        if not self.observations:
            return [*self.prompt, *self.response[:-1]]
        woven = (one for at, token in enumerate(self.response) for one in (*self.observations.get(at, ()), token))
        return [*self.prompt, *woven][:-1]

    @property
    def predicting(self) -> list[int]:
        """For each token of the response, the place in `inputs` whose logits predict it."""
        steps = (1 + len(self.observations.get(at, ())) for at in range(len(self.response)))
        return list(accumulate(steps, initial=len(self.prompt) - 2))[1:]


def entropy_of(log_probs: Tensor, probabilities: Tensor) -> Tensor:
    return -(probabilities * log_probs.clamp(min=-1e4)).sum(dim=-1)


@dataclass(frozen=True)
class Sampler:
    """The sampling settings, and the drawing of tokens under them."""

    stop_tokens: frozenset[int]
    temperature: float = 1.0
    top_p: float = 1.0
    greedy: bool = False
    top_k: int | None = None
    has_stop_text: Callable[[Sequence[int]], bool] | None = None

    def is_finished(self, sample: Sample) -> bool:
        return len(sample.response) >= sample.max_tokens or self.has_stopped(sample)

    def has_stopped(self, sample: Sample) -> bool:
        if not self.stop_tokens.isdisjoint(sample.response[-1:]):
            return True
        return self.has_stop_text is not None and self.has_stop_text(sample.response)

    def extend(self, samples: Sequence[Sample], logits: Tensor, rows: Sequence[int]) -> None:
        """Give each sample one more token, drawn from its row of the logits. Rows may be shared."""
        size = rows_at_once(logits)
        for number, chunk in enumerate(logits.split(size)):
            if places := [place for place, row in enumerate(rows) if row // size == number]:
                self._sample([samples[place] for place in places], chunk, [rows[place] % size for place in places])

    def _sample(self, samples: Sequence[Sample], logits: Tensor, rows: Sequence[int]) -> None:
        scaled = logits.float() / self.temperature
        # On a CPU, a second softmax is several times faster than `exp`.
        log_probs, probabilities = scaled.log_softmax(dim=-1), scaled.softmax(dim=-1)
        index = torch.tensor(rows, device=logits.device)
        if self.greedy:
            tokens = log_probs.argmax(dim=-1)[index]
        else:
            uniforms = torch.tensor([sample.uniforms[len(sample.response)] for sample in samples], device=logits.device)
            cumulative = self._nucleus(probabilities).cumsum(dim=-1).index_select(0, index)
            # The first token whose running total reaches (0, total] is never one of probability 0.
            targets = (1 - uniforms[:, None]).clamp(min=1e-12) * cumulative[:, -1:]
            tokens = torch.searchsorted(cumulative, targets).squeeze(1).clamp(max=logits.shape[-1] - 1)
        entropies = entropy_of(log_probs, probabilities)[index]
        drawn = zip(samples, tokens.tolist(), log_probs[index, tokens].tolist(), entropies.tolist(), strict=True)
        for sample, token, log_prob, entropy in drawn:
            sample.response.append(token)
            sample.log_probs.append(log_prob)
            sample.entropies.append(entropy)

    def _nucleus(self, probabilities: Tensor) -> Tensor:
        if self.top_k and self.top_k < probabilities.shape[-1]:  # As in vLLM, top-p is of what top-k leaves.
            kept, places = probabilities.topk(self.top_k, dim=-1)
            probabilities = torch.zeros_like(probabilities).scatter(-1, places, kept / kept.sum(dim=-1, keepdim=True))
        if self.top_p == 1:
            return probabilities
        descending, order = probabilities.sort(dim=-1, descending=True)
        beyond = descending.cumsum(dim=-1) - descending >= self.top_p
        return probabilities.scatter(-1, order, descending.masked_fill(beyond, 0))


def rows_at_once(logits: Tensor) -> int:
    return max((CPU_CHUNK if logits.is_cpu else DEVICE_CHUNK) // logits.shape[1], 1)


def log_probs_at(logits: Tensor, places: Tensor, temperature: float) -> Tensor:
    """Compute the log-probabilities at `places`, which index the flattened `logits` and may repeat.

    In fp32, a table of every token's and its two gradients would be the largest tensors of a pass, so none is made.
    """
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
