"""REINFORCE++'s advantages, against arithmetic and against verl's. tests/backends/skyrl/test_parity.py has SkyRL's."""

import pytest

from rlrun.config.schema import Algorithm
from rlrun.embedded import objective
from rlrun.embedded.samples import Sample
from tests import parity
from tests.backends.verl import test_parser
from tests.helpers import TINY, job, require_rig
from tests.rigs.verl_config import RIG

ask = test_parser.ask


@pytest.fixture(scope="module")
def rig():
    require_rig((RIG / ".installed").is_file(), "verl is not installed: run `make rigs`")


def advantages(samples, beta=0.0):
    return objective.token_advantages(samples, Algorithm(name="a", baseline="batch_mean", kl_reward_beta=beta))


def test_a_tokens_return_loses_only_the_kl_from_there_on():
    first = Sample([], response=[0, 0], reward=3, old_log_probs=[-1, -1], reference_log_probs=[-3, -5])
    second = Sample([], response=[0], reward=2, old_log_probs=[-1], reference_log_probs=[-1])
    # The returns are 3 - 6 / 2, 3 - 4 / 2 and 2, whose mean and variance are 1.
    assert advantages([first, second], beta=0.5) == [pytest.approx([-1, 0]), pytest.approx([1])]


@pytest.mark.parametrize("lengths", [[1], [1, 2]])
def test_equal_returns_have_no_advantage(lengths):
    assert advantages([Sample([], response=[0] * n, reward=0.1) for n in lengths]) == [[0] * n for n in lengths]


@pytest.mark.heavy
@pytest.mark.parametrize("beta", [0, 0.05])
def test_verl_computes_the_same(ask, samples, beta):
    same = ("algorithm.group_size=1", f"algorithm.kl_reward_beta={beta}", "rollout.max_response_tokens=20")
    run = job(*TINY, "algorithm=reinforce_pp", *same).run
    grpo = job("model=qwen3_8b", "backend=verl", *same).command.args
    args = [word.replace("adv_estimator=grpo", "adv_estimator=reinforce_plus_plus") for word in grpo]
    for seed in range(samples(3, 20)):
        batch = parity.random_batch(run, seed, prompts=12)
        verdict = ask(args, batch=batch)
        for name, expected in parity.embedded_result(run, batch).items():
            assert verdict[name] == pytest.approx(expected, rel=1e-4, abs=1e-7 if name == "gradients" else 1e-5), name
