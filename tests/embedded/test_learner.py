"""The learner against GRPO written out plainly: one sample at a time, nothing shared and nothing skipped."""

import copy
import random

import pytest
import torch

from rlrun.embedded.samples import Sample, Sampler

BASE = [
    "algorithm.prompts_per_step=4",
    "algorithm.group_size=4",
    "algorithm.clamp_eps_lower=0.02",
    "algorithm.clamp_eps_upper=0.05",
]
# A large epsilon keeps Adam from blowing rounding noise up to whole steps.
BASE += ["optim.lr=0.02", "optim.adam_eps=0.001"]


def log_probs(model, sample, temperature):
    logits = model(torch.tensor([[*sample.prompt, *sample.response]])).logits[0, len(sample.prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(sample.response)), sample.response]


def plain_grpo(model, reference, samples, run):
    algorithm, optim, temperature = run.algorithm, run.optim, run.rollout.temperature
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        weights, optim.lr, (optim.adam_beta1, optim.adam_beta2), optim.adam_eps, optim.weight_decay
    )
    with torch.no_grad():
        fixed = [
            (sample, log_probs(model, sample, temperature), log_probs(reference, sample, temperature))
            for sample in samples
        ]
    size = len(samples) // algorithm.minibatches
    for first in list(range(0, len(samples), size)) * algorithm.passes:
        losses = []
        for sample, old, ref in fixed[first : first + size]:
            new, advantage = log_probs(model, sample, temperature), sample.advantage
            ratio = (new - old).exp()
            gain = torch.min(
                ratio * advantage, ratio.clamp(1 - algorithm.clamp_eps_lower, 1 + algorithm.clamp_eps_upper) * advantage
            )
            if algorithm.dual_clip and advantage < 0:
                gain = gain.clamp(min=algorithm.dual_clip * advantage)
            d = new - ref
            kl = {"k1": d, "k2": d * d / 2, "k3": (-d).exp() + d - 1}[algorithm.kl_estimator]
            losses.append(algorithm.kl_beta * kl - gain)
        loss = {
            "token_mean": torch.cat(losses).mean(),
            "sequence_mean": torch.stack([part.mean() for part in losses]).mean(),
            "constant": torch.cat(losses).sum() / size / (algorithm.loss_divisor or 1),
        }[algorithm.loss_aggregation]
        optimizer.zero_grad()
        loss.backward()
        if optim.grad_clip:
            torch.nn.utils.clip_grad_norm_(weights, optim.grad_clip)
        optimizer.step()


@pytest.mark.parametrize(
    "overrides",
    [
        "algorithm.minibatches=1",
        "algorithm.minibatches=4 optim.weight_decay=0.1 optim.adam_beta1=0.5 optim.adam_beta2=0.9",
        "algorithm.passes=2 algorithm.dual_clip=1.05 optim.grad_clip=null",
        "algorithm.loss_aggregation=sequence_mean optim.micro_batch_size=3 optim.grad_clip=0.01",
        "algorithm.loss_aggregation=constant algorithm.loss_divisor=7 optim.micro_batch_tokens=10",
        "algorithm.kl_beta=0.5 rollout.temperature=0.7",
        "algorithm.kl_beta=0.5 algorithm.kl_estimator=k1 native.embedded.share_prefixes=false",
        "algorithm.kl_beta=0.5 algorithm.kl_estimator=k2 model.lora.rank=4 model.lora.alpha=8",
        "model.recompute=true model.lora.rank=4",
    ],
)
def test_a_rollouts_updates_equal_plain_grpo(trainer, overrides):
    ours = trainer(*BASE, *overrides.split())
    policy, rng = ours.policy, random.Random(0)
    reference = copy.deepcopy(policy.model)
    with torch.no_grad():  # Move the policy away from its reference, as earlier steps would have.
        for weight in policy.trainable.values():
            weight += 0.01 * torch.randn_like(weight)
    start = copy.deepcopy(policy.model)
    theirs = copy.deepcopy(policy.model)

    prompts = [prompt.tokens for prompt in ours.order.batch(1) for _ in range(4)]
    samples = [Sample(prompt, rng.randint(1, 5), [rng.random() for _ in range(5)]) for prompt in prompts]
    policy.generate(samples, Sampler(ours.stop_tokens, ours.run.rollout.temperature))
    for number, sample in enumerate(samples):
        sample.advantage = 0.0 if number // 4 == 1 else rng.gauss(0, 1)
    plain_grpo(theirs, reference, samples, ours.run)
    metrics = ours.learner.learn(samples, ours.run.optim.lr)

    found, expected, before = (
        torch.nn.utils.parameters_to_vector(model.parameters()) for model in (policy.model, theirs, start)
    )
    assert (found - expected).norm() < 1e-3 * (expected - before).norm()
    assert ("kl" in metrics) == ("kl_beta" in overrides)
    assert (metrics["clip_fraction"] > 0) == (ours.run.algorithm.updates_per_step > 1)
