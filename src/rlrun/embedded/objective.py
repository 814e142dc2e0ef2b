"""The algorithms' arithmetic: advantages, the loss of each token, and the learning rate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rlrun.config.schema import Algorithm, Optim
from rlrun.embedded.samples import Sample

# These bounds are verl's and SkyRL's, so that a run means the same here as there.
STD_EPSILON = 1e-6
VARIANCE_EPSILON = 1e-8
MAX_LOG_RATIO = 20.0
MAX_K3 = 10.0
MAX_SEQUENCE_LOG_RATIO = 10.0


class Tokens(NamedTuple):
    """The response tokens of some samples, one sample after another."""

    lengths: Sequence[int]
    advantages: Tensor
    log_probs: Tensor
    old: Tensor
    """The log-probabilities before this rollout's first update."""
    sampled: Tensor
    """The log-probabilities that the sampler computed."""
    reference: Tensor | None = None
    entropies: Tensor | None = None


class Losses(NamedTuple):
    """The loss, whether it was clipped, and the KL estimate, for each token."""

    total: Tensor
    clipped: Tensor
    kl: Tensor | None


def token_advantages(samples: Sequence[Sample], algorithm: Algorithm) -> list[list[float]]:
    """Compute the advantage of each token of a rollout."""
    returns = [token_returns(sample, algorithm) for sample in samples]
    if algorithm.baseline == "batch_mean":
        return whitened(returns)
    advantages = group_advantages([row[0] for row in returns], algorithm)
    return [[advantage] * len(row) for advantage, row in zip(advantages, returns, strict=True)]


def token_returns(sample: Sample, algorithm: Algorithm) -> list[float]:
    """Compute, for each token, the sample's reward less the KL penalty from that token on."""
    if not algorithm.kl_reward_beta:
        return [sample.reward] * len(sample.response)
    kls = [old - reference for old, reference in zip(sample.old_log_probs, sample.reference_log_probs, strict=True)]
    return [sample.reward - algorithm.kl_reward_beta * kl for kl in accumulate(reversed(kls))][::-1]


def whitened(returns: Sequence[Sequence[float]]) -> list[list[float]]:
    """Give all the tokens together a mean of 0 and a variance of 1."""
    flat = torch.tensor([value for row in returns for value in row], dtype=torch.float64)
    is_constant = (flat == flat[0]).all()
    flat = torch.zeros_like(flat) if is_constant else (flat - flat.mean()) / (flat.var() + VARIANCE_EPSILON).sqrt()
    return [row.tolist() for row in flat.split([len(row) for row in returns])]


def group_advantages(rewards: Sequence[float], algorithm: Algorithm) -> list[float]:
    """Compare each reward with the others of its prompt; consecutive samples form a group."""
    groups = torch.tensor(rewards, dtype=torch.float64).view(-1, algorithm.group_size)
    advantages = groups - groups.mean(dim=1, keepdim=True)
    if algorithm.baseline == "leave_one_out":
        advantages *= algorithm.group_size / (algorithm.group_size - 1)
    if algorithm.normalize_by_std and algorithm.group_size > 1:
        advantages /= groups.std(dim=1, keepdim=True) + STD_EPSILON
    # The mean of equal rewards can be off by a rounding error, and their advantage has to be exactly 0.
    advantages[(groups == groups[:, :1]).all(dim=1)] = 0.0
    return advantages.flatten().tolist()


def token_weights(lengths: Sequence[int], algorithm: Algorithm) -> list[float]:
    """Compute, for each sample of a mini-batch, the weight of one of its tokens in the loss."""
    match algorithm.loss_aggregation:
        case "token_mean":
            return [1 / sum(lengths)] * len(lengths)
        case "sequence_mean":
            return [1 / (len(lengths) * length) for length in lengths]
        case "constant":
            assert algorithm.loss_divisor is not None
            return [1 / (len(lengths) * algorithm.loss_divisor)] * len(lengths)


def token_losses(tokens: Tokens, algorithm: Algorithm) -> Losses:
    log_probs, old = tokens.log_probs, tokens.old
    if algorithm.policy_loss == "gspo":
        # Each token gets its sample's mean log-ratio as its value, and keeps its own gradient.
        parts = (log_probs - old).detach().split(list(tokens.lengths))
        means = torch.cat([part.mean().expand_as(part) for part in parts])
        log_probs = (log_probs - log_probs.detach() + means).clamp(max=MAX_SEQUENCE_LOG_RATIO)
        old = torch.zeros_like(old)
    total, clipped = policy_loss(log_probs, old, tokens.advantages, algorithm)
    if algorithm.tis_cap is not None:
        weights = (tokens.old - tokens.sampled).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
        total = total * weights.clamp(max=algorithm.tis_cap)
    if tokens.entropies is not None:
        total = total - algorithm.entropy_bonus * tokens.entropies
    kl = None if tokens.reference is None else kl_estimate(tokens.log_probs, tokens.reference, algorithm)
    return Losses(total if kl is None else total + algorithm.kl_beta * kl, clipped, kl)


def policy_loss(log_probs: Tensor, old: Tensor, advantages: Tensor, algorithm: Algorithm) -> tuple[Tensor, Tensor]:
    """Compute each token's surrogate loss, and whether it was clipped."""
    ratio = (log_probs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    bounded = ratio.clamp(1 - algorithm.clamp_eps_lower, 1 + algorithm.clamp_eps_upper)
    if algorithm.policy_loss == "cispo":
        return -bounded.detach() * advantages * log_probs, bounded != ratio
    free, clamped = -advantages * ratio, -advantages * bounded
    loss = torch.maximum(free, clamped)
    if algorithm.dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * algorithm.dual_clip), loss)
    return loss, clamped > free


def kl_estimate(log_probs: Tensor, reference: Tensor, algorithm: Algorithm) -> Tensor:
    difference = log_probs - reference
    match algorithm.kl_estimator:
        case "k1":
            return difference
        case "k2":
            return difference.square() / 2
        case "k3":
            bounded = difference.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
            return ((-bounded).exp() + bounded - 1).clamp(max=MAX_K3)


def learning_rate(step: int, steps: int, optim: Optim) -> float:
    """Compute the rate of rollout `step`, counted from 1. As in verl and Megatron, a warm-up starts at 0."""
    finished = step - 1
    if finished < optim.warmup_steps:
        return optim.lr * finished / optim.warmup_steps
    progress = (finished - optim.warmup_steps) / (steps - optim.warmup_steps)
    match optim.schedule:
        case "constant":
            return optim.lr
        case "linear":
            return optim.lr * (1 - progress)
        case "cosine":
            return optim.lr * (1 + math.cos(math.pi * progress)) / 2
