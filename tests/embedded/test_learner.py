"""The learner against GRPO written out plainly: one sample at a time, nothing shared and nothing skipped."""

import copy
import random

import pytest
import torch

from rlrun.embedded.samples import Sample, Sampler

pytestmark = pytest.mark.heavy

BASE = [
    "algorithm.prompts_per_step=4",
    "algorithm.group_size=4",
    "algorithm.clamp_eps_lower=0.02",
    "algorithm.clamp_eps_upper=0.05",
]
# A large epsilon keeps Adam from blowing rounding noise up to whole steps.
BASE += ["optim.lr=0.02", "optim.adam_eps=0.001"]


def scored(model, sample, temperature):
    """The log-probability of each response token, and the entropy where it was drawn."""
    logits = model(torch.tensor([[*sample.prompt, *sample.response]])).logits[0, len(sample.prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(sample.response)), distribution.entropy()


def plain_advantages(rewards, algorithm):
    for group in torch.tensor(rewards, dtype=torch.float64).view(-1, algorithm.group_size):
        for reward in group:
            others = (group.sum() - reward) / (len(group) - 1)
            baseline = others if algorithm.baseline == "leave_one_out" else group.mean()
            yield float((reward - baseline) / (group.std() + 1e-6 if algorithm.normalize_by_std else 1))


def plain_losses(model, sample, old, reference, advantage, run):
    algorithm = run.algorithm
    new, entropy = scored(model, sample, run.rollout.temperature)
    ratio = (new - old).mean().exp().expand_as(new) if algorithm.policy_loss == "gspo" else (new - old).exp()
    clamped = ratio.clamp(1 - algorithm.clamp_eps_lower, 1 + algorithm.clamp_eps_upper)
    gain = torch.min(ratio * advantage, clamped * advantage)
    if algorithm.policy_loss == "cispo":
        gain = clamped.detach() * advantage * new
    if algorithm.dual_clip and advantage < 0:
        gain = gain.clamp(min=algorithm.dual_clip * advantage)
    if algorithm.tis_cap:
        gain = gain * (old - torch.tensor(sample.log_probs)).exp().clamp(max=algorithm.tis_cap)
    d = new - reference
    kl = {"k1": d, "k2": d * d / 2, "k3": (-d).exp() + d - 1}[algorithm.kl_estimator]
    return algorithm.kl_beta * kl - gain - algorithm.entropy_bonus * entropy


def plain_grpo(model, reference, samples, run):
    algorithm, optim = run.algorithm, run.optim
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    betas = optim.adam_beta1, optim.adam_beta2
    optimizer = torch.optim.AdamW(weights, optim.lr, betas, optim.adam_eps, optim.weight_decay)
    with torch.no_grad():
        olds, refs = (
            [scored(one, sample, run.rollout.temperature)[0] for sample in samples] for one in (model, reference)
        )
    kls = [(old - ref).sum().item() for old, ref in zip(olds, refs, strict=True)]
    rewards = [sample.reward - algorithm.kl_reward_beta * kl for sample, kl in zip(samples, kls, strict=True)]
    fixed = list(zip(samples, olds, refs, plain_advantages(rewards, algorithm), strict=True))
    size = len(samples) // algorithm.minibatches
    for first in list(range(0, len(samples), size)) * algorithm.passes:
        losses = [plain_losses(model, *row, run) for row in fixed[first : first + size]]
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
        "algorithm=gspo",
        "algorithm=cispo",
        "algorithm=dr_grpo",
        "algorithm=rloo algorithm.kl_reward_beta=0.5",
        "algorithm.kl_reward_beta=0.5 model.lora.rank=4",
        "algorithm.entropy_bonus=0.5",
        "algorithm.tis_cap=0.7",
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
        sample.reward = 0.5 if number // 4 == 1 else rng.gauss(0, 1)
    plain_grpo(theirs, reference, samples, ours.run)
    metrics = ours.learner.learn(samples, ours.run.optim.lr)

    found, expected, before = (
        torch.nn.utils.parameters_to_vector(model.parameters()) for model in (policy.model, theirs, start)
    )
    assert (found - expected).norm() < 1e-3 * (expected - before).norm()
    assert ("kl" in metrics) == ("_beta=" in overrides)
    assert (metrics["clip_fraction"] > 0) == (ours.run.algorithm.updates_per_step > 1)
