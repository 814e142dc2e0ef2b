"""How the embedded trainer changes the weights when it is given the scripted rollouts."""

import itertools
import math
from typing import NamedTuple
from unittest import mock

import torch

from rlrun.embedded import objective
from rlrun.embedded.policy import Policy
from rlrun.embedded.trainer import Trainer
from rlrun.runtime.metrics import read_rows
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from tests.helpers import job, write
from tests.rigs.common import script
from tests.training import task

SETTINGS = (*task.SETTINGS, "run.steps=3", "run.eval_every=null", "optim.lr=3e-3", "optim.warmup_steps=0")
REWARD = """
    def score(response, answer):
        return sum(int(word) for word in response.split() if word.isdigit()) / 36
"""


class Outcome(NamedTuple):
    change: torch.Tensor
    rows: list
    margins: tuple = ()
    """How near each token's ratio came to the edge of the clamp, where its gradient jumps to 0."""

    @classmethod
    def of(cls, folder, weights):
        return cls(weights - task.weights_of("weights"), [row for row in read_rows(folder) if row["step"]])

    def distance_to(self, reference):
        """As a part of the reference's own change."""
        return float((self.change - reference.change).norm() / reference.change.norm())


def advantage_scale(trainer):
    """Megatron's advantages are larger by this factor, as it takes the population's std."""
    return math.sqrt(task.GROUP / (task.GROUP - 1)) if trainer == "megatron" else 1


def write_task():
    """All prompts are the same, since each trainer draws them in an order of its own."""
    task.write_model()
    task.write_problems(["4 2"] * 4 * task.PROMPTS)
    write("reward.py", REWARD)


def embedded(*overrides, precision="fp32", flipped=None):
    """`flipped` is the place, in `margins`, of a token whose ratio is put on the other side of the edge."""
    planned = job(*SETTINGS, *overrides, "backend=embedded", "hardware=cpu", f"native.embedded.precision={precision}")
    freeze(planned, fresh=True)
    generate, policy_loss, positions, margins = Policy.generate, objective.policy_loss, itertools.count(), []

    def follow_script(policy, samples, sampler):
        if sampler.greedy:  # An evaluation.
            return generate(policy, samples, sampler)
        for sample in samples:
            sample.response = script.response(next(positions))
        for sample, log_probs in zip(samples, policy.score(samples), strict=True):
            sample.log_probs, sample.entropies = log_probs, [0.0]
        return None

    def watch_the_clamp(log_probs, old, advantages, algorithm):
        ratios = (log_probs - old).detach().exp()
        edges = torch.where(advantages > 0, 1 + algorithm.clamp_eps_upper, 1 - algorithm.clamp_eps_lower)
        if flipped is not None and 0 <= (at := flipped - len(margins)) < len(old):
            old = old.clone()
            old[at] = log_probs[at].detach() - (2 * edges[at] - ratios[at]).log()
        margins.extend(torch.where((ratios - 1).abs() > 1e-5, (ratios - edges).abs(), math.inf).tolist())
        return policy_loss(log_probs, old, advantages, algorithm)

    trainer = Trainer(RunFolder(planned.directory))
    with (
        mock.patch.object(Policy, "generate", follow_script),
        mock.patch.object(objective, "policy_loss", watch_the_clamp),
    ):
        trainer.train()
    weights = torch.nn.utils.parameters_to_vector(trainer.policy.model.parameters()).detach()
    # The frameworks keep or export their weights in bf16.
    outcome = Outcome.of(planned.directory, weights.bfloat16().float() if precision == "bf16" else weights)
    return outcome._replace(margins=tuple(margins))
