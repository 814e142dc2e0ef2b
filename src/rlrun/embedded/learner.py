"""The optimiser updates that one rollout gives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import fmean

import torch
from torch import Tensor

from rlrun.config.schema import Algorithm, Optim
from rlrun.embedded import objective
from rlrun.embedded.policy import Policy
from rlrun.embedded.samples import Sample
from rlrun.findings import RlrunError, error


class DivergedError(RlrunError):
    """A number that training depends on is not finite."""

    def __init__(self, what: str, row: dict[str, float]) -> None:
        super().__init__(error("diverged", f"{what}: training has diverged. Try a lower optim.lr.", "optim.lr"))
        self.row = row
        """The metrics that show it."""


class Learner:
    """The optimiser, and the updates that it makes from each rollout."""

    def __init__(self, policy: Policy, algorithm: Algorithm, optim: Optim) -> None:
        self._policy, self._algorithm, self._optim = policy, algorithm, optim
        self._weights = list(policy.trainable.values())
        self.optimizer = torch.optim.AdamW(
            self._weights,
            lr=optim.lr,
            betas=(optim.adam_beta1, optim.adam_beta2),
            eps=optim.adam_eps,
            weight_decay=optim.weight_decay,
            fused=True,
        )

    def learn(self, samples: Sequence[Sample], lr: float) -> dict[str, float]:
        """Train on a rollout whose rewards are set, and return the mean metrics of its updates."""
        self._prepare(samples)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        size = self._algorithm.samples_per_update
        minibatches = [samples[first : first + size] for first in range(0, len(samples), size)]
        updates = [self._update(minibatch) for minibatch in minibatches * self._algorithm.passes]
        return {name: fmean(update[name] for update in updates) for name in updates[0]} | _logprob_gap(samples)

    def _prepare(self, samples: Sequence[Sample]) -> None:
        """Set each sample's advantages, and its log-probabilities under the reference and the policy as it is."""
        algorithm = self._algorithm
        if algorithm.uses_reference:
            for sample, log_probs in zip(samples, self._policy.score(samples, reference=True), strict=True):
                sample.reference_log_probs = log_probs
        if algorithm.kl_reward_beta:
            self._set_old_log_probs(samples)
        for sample, advantages in zip(samples, objective.token_advantages(samples, algorithm), strict=True):
            sample.advantages = advantages
        if not algorithm.kl_reward_beta:
            # The first mini-batch runs on the current weights, so its own forward pass gives its old log-probabilities.
            self._set_old_log_probs(self._with_gradient(samples[algorithm.samples_per_update :]))

    def _set_old_log_probs(self, samples: Sequence[Sample]) -> None:
        # Normalising would blow a rounding error in the KL penalty up to a whole advantage.
        reuse = self._policy.sampler_is_exact and not self._algorithm.kl_reward_beta
        found = [sample.log_probs for sample in samples] if reuse else self._policy.score(samples)
        for sample, log_probs in zip(samples, found, strict=True):
            sample.old_log_probs = log_probs

    def _backward(self, minibatch: Sequence[Sample]) -> dict[str, float]:
        """Accumulate the gradient of a mini-batch's loss, and return its metrics."""
        algorithm = self._algorithm
        # Every sample counts in the denominators, including those that need no forward pass.
        lengths = [len(sample.response) for sample in minibatch]
        share = dict(zip(map(id, minibatch), objective.token_weights(lengths, algorithm), strict=True))
        loss_sum = clipped_tokens = kl_sum = 0.0
        for pack in self._policy.layout.packs(self._with_gradient(minibatch)):
            losses = objective.token_losses(self._tokens(pack), algorithm)
            loss = losses.total @ self._flat([share[id(sample)]] * len(sample.response) for sample in pack)
            loss.backward()
            loss_sum += loss.item()
            clipped_tokens += losses.clipped.sum().item()
            kl_sum += 0 if losses.kl is None else losses.kl.sum().item()
        metrics = {"loss": loss_sum, "clip_fraction": clipped_tokens / sum(lengths)}
        return metrics | ({"kl": kl_sum / sum(lengths)} if algorithm.uses_reference else {})

    def _tokens(self, pack: Sequence[Sample]) -> objective.Tokens:
        algorithm = self._algorithm
        log_probs, entropies = self._policy.forward(pack, with_entropies=algorithm.entropy_bonus > 0)
        lengths = [len(sample.response) for sample in pack]
        for sample, own in zip(pack, log_probs.detach().cpu().split(lengths), strict=True):
            sample.old_log_probs = sample.old_log_probs or own.tolist()
        return objective.Tokens(
            lengths=lengths,
            advantages=self._flat(sample.advantages for sample in pack),
            log_probs=log_probs,
            old=self._flat(sample.old_log_probs for sample in pack),
            sampled=self._flat(sample.log_probs for sample in pack),
            reference=self._flat(sample.reference_log_probs for sample in pack) if algorithm.uses_reference else None,
            entropies=entropies,
        )

    def _update(self, minibatch: Sequence[Sample]) -> dict[str, float]:
        metrics = self._backward(minibatch)
        # Zeros, not None: Adam's momentum and the decay still act when no sample has a gradient.
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in self._weights if weight.grad is not None])
        if not norm.isfinite():
            raise DivergedError(f"The gradient's norm is {norm.item()}", {**metrics, "grad_norm": norm.item()})
        if self._optim.grad_clip and norm > self._optim.grad_clip:
            torch.nn.utils.clip_grads_with_norm_(self._weights, self._optim.grad_clip, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {**metrics, "grad_norm": norm.item()}

    def _with_gradient(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        all_count = self._algorithm.uses_reference or self._algorithm.entropy_bonus
        return samples if all_count else [sample for sample in samples if any(sample.advantages)]

    def _flat(self, rows: Iterable[Sequence[float]]) -> Tensor:
        return torch.tensor([value for row in rows for value in row], device=self._policy.device)


def _logprob_gap(samples: Sequence[Sample]) -> dict[str, float]:
    """Measure the gap between the sampler and a training pass, over the samples that had one before any update."""
    scored = [sample for sample in samples if sample.old_log_probs and sample.old_log_probs is not sample.log_probs]
    gaps = [abs(old - drawn) for s in scored for old, drawn in zip(s.old_log_probs, s.log_probs, strict=True)]
    return {"logprob_gap": fmean(gaps)} if gaps else {}
