import math
import random
from pathlib import Path

import pytest

from rlrun import health
from tests.helpers import TINY, job

FINE = {"reward": 0.5, "pass@1": 0.5, "flat_groups": 0.2, "truncated": 0.05, "grad_norm": 1.0, "logprob_gap": 0.02}
FLAT = {"flat_groups": 1.0, "grad_norm": 0.0}
CUT_OFF = {"truncated": 0.8, "truncated_pass": 0.0, "pass@1": 0.1}


def remarks(*stretches, overrides=()):
    """Each stretch is a number of steps, and how they differ from fine ones."""
    rows = [FINE | changes for steps, changes in stretches for _ in range(steps)]
    rows = [{"step": step, **row} for step, row in enumerate(rows, 1)]
    return {one.code: one.message for one in health.remarks(job(*TINY, *overrides).run, rows, Path(), "RUN")}


def evaluated(score, error=None):
    return 1, {"eval_reward": score} | ({} if error is None else {"eval_stderr": error})


@pytest.mark.parametrize(
    ("stretches", "code", "figures"),
    [
        ([(5, FLAT)], "no-gradient", "Steps 1 to 5 had next to no gradient from the reward: in 100% of groups"),
        ([(9, {}), (9, FLAT), (1, {"flat_groups": 0.9}), (2, FLAT)], "no-gradient", "Steps 10 to 21"),
        ([(5, {}), (5, CUT_OFF)], "mostly-truncated", "In steps 6 to 10, 80% of samples were cut off, and 0% of those"),
        ([(5, {}), (5, {"truncated": 1.0, "truncated_pass": 0.5})], "mostly-truncated", "100% of samples"),
        ([(5, {}), (2, {"loss": math.nan})], "diverged", "loss is nan from step 6 on"),
        ([(10, {}), (5, {"reward": 0.1})], "diverged", "from 0.5 up to step 10 to 0.1 in the 5 steps up to 15"),
        ([(1, {}), (11, {"reward": 0.02})], "diverged", "from 0.5 up to step 1 to 0.02"),
        ([(20, {"flat_groups": 0.99})], "no-gradient", "in 99% of groups"),
        ([(3, {}), (2, {"logprob_gap": 0.4})], "sampler-differs", "since step 4, and is 0.4 at step 5"),
        ([evaluated(0.8, 0.02), evaluated(0.5, 0.03)], "held-out-lost", "from 0.8 at step 1 to 0.5 at step 2"),
        ([evaluated(0.8), evaluated(0.3), evaluated(0.2)], "held-out-lost", "to 0.2 at step 3"),
    ],
)
def test_trouble_gets_one_remark_with_its_figures(stretches, code, figures):
    found = remarks(*stretches)
    assert (list(found), figures in found[code]) == ([code], True), found


@pytest.mark.parametrize(
    ("stretches", "overrides"),
    [
        ([(9, {}), (4, FLAT)], ()),
        ([(9, FLAT), (3, {})], ()),
        ([(9, {}), (30, FLAT | {"reward": 1.0})], ()),
        ([(9, {"reward": -0.5}), (30, FLAT | {"reward": 0.0})], ()),
        ([(1, {"flat_groups": 1.0, "reward": step / 20}) for step in range(9)], ["algorithm=reinforce_pp"]),
        ([(5, {"truncated": 1.0, "pass@1": 0, "reward": reward}) for reward in (0.1, 0.85)], ()),
        ([(9, {"reward": math.nan})], ()),
        ([(9, {"flat_groups": 0.97})], ["algorithm.dynamic_sampling=true"]),
        ([(9, {"truncated": 1.0, "truncated_pass": 0.5})], ()),
        ([(3, {"grad_norm": math.inf}), (1, {})], ()),
        ([(9, {"logprob_gap": 0.2})], ["rollout.top_p=0.7"]),
        ([evaluated(0.4, 0.09), evaluated(0.2, 0.07)], ()),
        ([evaluated(0.8), evaluated(0.3)], ()),
        ([(20, {"reward": "text", "truncated": None, "loss": [1], "eval_reward": 10**400})], ()),
    ],
)
def test_what_the_numbers_do_not_show_gets_none(stretches, overrides):
    assert remarks(*stretches, overrides=overrides) == {}


@pytest.mark.parametrize("override", ["algorithm.dynamic_sampling=true", "algorithm=reinforce_pp"])
def test_a_constant_reward_gets_its_remark_though_something_else_gives_a_gradient(override):
    assert list(remarks((5, {"flat_groups": 1.0}), overrides=[override])) == ["no-gradient"]


def test_noise_alone_gets_no_remark(samples):
    """Runs that level off anywhere, with as few as 8 prompts a step and 30 held out."""
    run, remarked = job(*TINY).run, 0
    for seed in range(runs := samples(40, 1000)):
        rng, rows = random.Random(seed), []
        level, prompts, held_out = rng.uniform(0.1, 0.9), rng.choice([8, 64]), rng.choice([30, 500])
        for step in range(1, rng.choice([20, 300])):
            rows.append({"step": step, "reward": sum(rng.random() < level for _ in range(prompts)) / prompts})
            if step % 10 == 0:
                score = sum(rng.random() < level for _ in range(held_out)) / held_out
                rows[-1] |= {"eval_reward": score, "eval_stderr": math.sqrt(score * (1 - score) / (held_out - 1))}
        remarked += bool(health.remarks(run, rows, Path(), "RUN"))
    print(f"{remarked} of {runs}")
    assert remarked <= runs // 100
