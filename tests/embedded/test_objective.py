"""Expected values are what verl 0.9.1's and Megatron-RL's own functions give, or follow by arithmetic."""

import math

import pytest
import torch
from pytest import approx  # noqa: PT013

from rlrun.config.schema import Algorithm, Optim
from rlrun.embedded import objective


def algorithm(**settings):
    return Algorithm(name="test", **settings)


def test_advantages_are_verls():
    assert objective.group_advantages([1, 0, 0, 0], algorithm(group_size=4)) == approx([1.499997, *[-0.499999] * 3])
    plain = algorithm(group_size=4, normalize_by_std=False)
    assert objective.group_advantages([1, 0, 0, 0, 5, 5, 5, 1], plain) == [0.75, -0.25, -0.25, -0.25, 1, 1, 1, -3]


def test_equal_rewards_and_lone_samples_have_no_advantage():
    assert objective.group_advantages([0.1] * 3, algorithm(group_size=3)) == [0, 0, 0]
    assert objective.group_advantages([1, 0], algorithm(group_size=1)) == [0, 0]


@pytest.mark.parametrize(
    ("ratio", "advantage", "settings", "loss", "is_clipped"),
    [
        (1.5, 1, {}, -1.2, True),
        (1.5, 1, {"clamp_eps_upper": 0.28}, -1.28, True),
        (0.5, 1, {}, -0.5, False),
        (0.5, -1, {"clamp_eps_lower": 0.1}, 0.9, True),
        (5, -1, {}, 5, False),
        (5, -1, {"dual_clip": 3}, 3, False),
        (5, 1, {"dual_clip": 3}, -1.2, True),
    ],
)
def test_the_clamp(ratio, advantage, settings, loss, is_clipped):
    found = objective.policy_loss(
        torch.tensor(math.log(ratio)), torch.tensor(0.0), torch.tensor(advantage), algorithm(**settings)
    )
    assert (found[0].item(), found[1].item()) == (approx(loss), is_clipped)


@pytest.mark.parametrize(("estimator", "expected"), [("k1", [0.5, -5]), ("k2", [0.125, 12.5]), ("k3", [0.10653, 10])])
def test_kl_estimators_are_verls(estimator, expected):
    found = objective.kl_estimate(torch.tensor([0.5, -5]), torch.zeros(2), algorithm(kl_estimator=estimator))
    assert found.tolist() == approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("advantage", "expected"),
    [(1.0, [-1.2780341470, -0.9998126925, -0.3636240319]), (-1.0, [1.6506871237, 1.0001873075, 0.8042554093])],
)
def test_the_whole_loss_is_megatrons(advantage, expected):
    settings, current = algorithm(clamp_eps_upper=0.28), torch.tensor([-0.5, -1, -2])
    loss, _ = objective.policy_loss(current, torch.tensor(-1.0), torch.tensor(advantage), settings)
    assert (loss + 0.01 * objective.kl_estimate(current, torch.tensor(-1.2), settings)).tolist() == approx(expected)


@pytest.mark.parametrize(
    ("aggregation", "expected"), [("token_mean", 1.4), ("sequence_mean", 2.0), ("constant", 0.875)]
)
def test_aggregation_is_verls(aggregation, expected):
    first, second = objective.token_weights([4, 1], algorithm(loss_aggregation=aggregation, loss_divisor=4))
    assert first * sum([1, 1, 1, 1]) + second * 3 == approx(expected)


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 4])
def test_schedules_are_those_of_transformers(schedule, warmup):
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    theirs = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, warmup, 10)
    for step in range(1, 11):
        ours = objective.learning_rate(step, 10, Optim(lr=0.5, schedule=schedule, warmup_steps=warmup))
        assert ours == approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
