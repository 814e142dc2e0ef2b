"""SkyRL's own trainer and worker, configured by rlrun's arguments, against the embedded trainer."""

import pytest

from rlrun.plan.planner import open_catalog
from tests.helpers import findings, job
from tests.parity import embedded_result, random_batch
from tests.rigs.skyrl_client import computed

pytestmark = pytest.mark.heavy

SKYRL = ("backend=skyrl", "model=qwen3_4b", "env=gsm8k", "hardware=1x1h100")
BY_SEQUENCE = "algorithm.loss_aggregation=sequence_mean"
LOSS_NOTES = {"advantage-differs", "kl-differs", "entropy-differs"}


def close_to(result):
    # A token's gradient is far below 1, so an absolute 1e-5 would hide a wrong one.
    bounds = {"advantages": 1e-5, "loss": 1e-5, "gradients": 1e-7}
    return {name: pytest.approx(value, rel=1e-5, abs=bounds[name]) for name, value in result.items()}


def loss_notes(*overrides):
    return {finding.code for finding in findings(*SKYRL, *overrides)} & LOSS_NOTES


@pytest.mark.parametrize(
    "overrides",
    [
        *(f"algorithm={name}" for name in open_catalog().options("algorithm") if name != "ppo"),
        *(f"algorithm=reinforce_pp algorithm.kl_reward_beta={beta}" for beta in (0, 0.05)),
        "algorithm.dual_clip=1.5",
        "algorithm.clamp_eps_lower=0.1 algorithm.clamp_eps_upper=0.4 optim.micro_batch_size=4",
        "algorithm=cispo algorithm.clamp_eps_lower=0.3 algorithm.clamp_eps_upper=0.5",
        "algorithm.loss_aggregation=constant algorithm.loss_divisor=12.5",
        "algorithm.kl_reward_beta=0.05",
        *(f"algorithm={name} algorithm.tis_cap=1.5" for name in ("grpo", "gspo", "cispo")),
        *(f"{BY_SEQUENCE} algorithm.kl_beta=0.1 algorithm.kl_estimator={name}" for name in ("k1", "k2", "k3")),
        f"{BY_SEQUENCE} algorithm.entropy_bonus=0.1",
    ],
)
def test_advantages_loss_and_gradients_are_the_embedded_trainers(overrides, samples):
    planned = job(*SKYRL, *overrides.split())
    assert loss_notes(*overrides.split()) == set()
    for seed in range(samples(3, 20)):
        batch = random_batch(planned.run, seed, prompts=3 if planned.run.algorithm.group_size > 1 else 12)
        assert computed(planned, batch) == close_to(embedded_result(planned.run, batch))


@pytest.mark.parametrize(
    ("term", "code"), [("algorithm.kl_beta=0.1", "kl-differs"), ("algorithm.entropy_bonus=0.1", "entropy-differs")]
)
@pytest.mark.parametrize("algorithm", ["algorithm=grpo", "algorithm=dr_grpo"])
def test_kl_and_entropy_are_sequence_means_whatever_the_aggregation(algorithm, term, code):
    planned = job(*SKYRL, algorithm, term)
    batch = random_batch(planned.run, seed=0)
    policy = embedded_result(job(*SKYRL, algorithm).run, batch)
    with_term, without = (embedded_result(job(*SKYRL, BY_SEQUENCE, *more).run, batch) for more in ([term], []))
    gradients = zip(policy["gradients"], with_term["gradients"], without["gradients"], strict=True)
    expected = {
        "advantages": policy["advantages"],
        "loss": policy["loss"] + with_term["loss"] - without["loss"],
        "gradients": [base + plus - minus for base, plus, minus in gradients],
    }
    assert computed(planned, batch) == close_to(expected)
    assert expected != close_to(embedded_result(planned.run, batch))
    assert loss_notes(algorithm, term) == {code}


def test_a_group_of_one_has_no_baseline():
    planned = job(*SKYRL, "algorithm.group_size=1")
    batch = random_batch(planned.run, seed=0, prompts=8)
    assert computed(planned, batch)["advantages"] == pytest.approx(batch["scores"], abs=1e-5)
    assert loss_notes("algorithm.group_size=1") == {"advantage-differs"}


def test_the_old_versions_kl_term_cannot_move_the_policy():
    planned = job(*SKYRL, "backend.version=0.3.1", "run.epochs=1")
    assert computed(planned, random_batch(planned.run, seed=0)) == {"kl_has_gradient": False}
