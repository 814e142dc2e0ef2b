"""Random batches, and what the embedded trainer makes of them, for comparing with a framework's own functions."""

import random

import torch

from rlrun.embedded import objective
from rlrun.embedded.samples import Sample
from rlrun.runtime.reward import Spec


def random_batch(run, seed, prompts=3):
    """One mini-batch as plain lists, with a row for each sample. Consecutive samples form a group."""
    rng, size = random.Random(seed), run.algorithm.group_size
    limit = min(run.rollout.max_response_tokens, 64)
    lengths = [rng.randint(1, limit) for _ in range(prompts * size)]
    old = [[-rng.expovariate(0.7) for _ in range(length)] for length in lengths]

    def near(spread):
        return [[value + rng.gauss(0, spread) for value in row] for row in old]

    # Narrow enough for some samples to fall inside GSPO's clamp, and wide enough to meet every other bound.
    moved = [rng.choice(rows) for rows in zip(near(1e-4), near(0.2), near(1.5), strict=True)]
    return {
        "scores": [1.0] * size + [rng.choice([0.0, 1.0, rng.random()]) for _ in lengths[size:]],
        "log_probs": moved,
        "old": old,
        "sampled": near(0.5),
        "reference": near(1.0),
        "entropies": [[rng.uniform(0, 3) for _ in row] for row in old],
    }


def embedded_result(run, batch):
    """The `advantages` of the first tokens; the `loss`; and its `gradients` by each log-probability."""
    algorithm, lengths = run.algorithm, [len(row) for row in batch["old"]]
    overlong = {"overlong_buffer_tokens": run.overlong_buffer_tokens, "overlong_penalty": algorithm.overlong_penalty}
    penalty = Spec("", "", 1, 1, max_response_tokens=run.rollout.max_response_tokens or 0, **overlong).penalty
    samples = [
        Sample(
            [],
            response=[0] * len(old),
            reward=score - penalty(len(old)),
            old_log_probs=old,
            reference_log_probs=reference,
        )
        for score, old, reference in zip(batch["scores"], batch["old"], batch["reference"], strict=True)
    ]
    advantages = objective.token_advantages(samples, algorithm)
    flat = {name: torch.tensor([value for row in batch[name] for value in row]) for name in batch.keys() - {"scores"}}

    def per_token(values):
        return torch.tensor(values).repeat_interleave(torch.tensor(lengths))

    flat["log_probs"].requires_grad_()
    flat["advantages"] = torch.tensor([value for row in advantages for value in row])
    losses = objective.token_losses(objective.Tokens(lengths, **flat), algorithm)
    loss = losses.total @ per_token(objective.token_weights(lengths, algorithm))
    loss.backward()
    return {
        "advantages": [row[0] for row in advantages],
        "loss": loss.item(),
        "gradients": flat["log_probs"].grad.tolist(),
    }
