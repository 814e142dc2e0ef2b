"""Given the same rollouts, each real trainer changes the weights as the embedded trainer does."""

import math

import pytest

from rlrun.backends.support import TRAINED
from rlrun.config.keys import DEFAULTS
from tests.helpers import ROOT, findings, job
from tests.launch.cluster import variables
from tests.training import reference, task
from tests.training.reference import Outcome
from tests.training.trainers import TRAINERS

CASES = {
    **{file.stem: (f"algorithm={file.stem}",) for file in sorted(ROOT.glob("conf/algorithm/*.yaml"))},
    # No preset has a KL term in its loss. This is the GRPO paper's form, with a beta that shows within three steps.
    "grpo-kl": ("algorithm=grpo", "algorithm.kl_beta=0.2", "algorithm.loss_aggregation=sequence_mean"),
}
REFUSED = {"verl": (), "skyrl": (), "slime": ("dr_grpo", "rloo"), "megatron": ("cispo", "dr_grpo", "gspo", "rloo")}
QUICK = {("verl", "grpo-kl")}
TWO_RANKS = {"grpo-kl", "dapo"}
"""Under --full, these cases have two data-parallel ranks."""


def tolerance(settings, exact):
    """Twice what rounding alone does: a framework rounds in more places than the embedded trainer, and in others."""
    return 2 * reference.embedded(*settings, precision="bf16").distance_to(exact)


@pytest.mark.parametrize("trainer", REFUSED)
def test_only_refused_cases_are_left_out(trainer):
    run = ("model=qwen3_4b", "env=gsm8k", f"backend={trainer}")
    assert tuple(case for case in CASES if findings(*run, *CASES[case], code="unsupported")) == REFUSED[trainer]


def test_the_support_table_claims_only_keys_that_are_set_here():
    reference.write_task()
    runs = [job(*reference.SETTINGS, *case).run for case in CASES.values()]
    assert [key for key in TRAINED if all(run.value(key) == DEFAULTS[key] for run in runs)] == []


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case != "grpo-kl")) for case in CASES])
def test_a_wrong_setting_is_further_off_than_rounding(case):
    reference.write_task()
    exact, algorithm = reference.embedded(*CASES[case]), job(*reference.SETTINGS, *CASES[case]).run.algorithm
    other = "token_mean" if algorithm.loss_aggregation == "sequence_mean" else "sequence_mean"
    mistakes = {
        "clamp eps": ("algorithm.clamp_eps_lower=0.1", "algorithm.clamp_eps_upper=0.1"),
        "aggregation": (f"algorithm.loss_aggregation={other}", "algorithm.loss_divisor=null"),
        "KL beta": ("algorithm.kl_beta=0.4",),
    }
    distances = {name: reference.embedded(*CASES[case], *wrong).distance_to(exact) for name, wrong in mistakes.items()}
    limit = tolerance(CASES[case], exact)
    print(f"\n{case}: tolerance {limit:.3f};", *(f"{name} {distance:.3f};" for name, distance in distances.items()))
    assert min(distances.values()) > limit


@pytest.mark.parametrize(
    ("trainer", "case"),
    [
        pytest.param(trainer, case, marks=[pytest.mark.slow] * ((trainer, case) not in QUICK))
        for trainer, refused in REFUSED.items()
        for case in CASES
        if case not in refused
    ],
)
def test_the_same_rollouts_give_the_same_weights(trainer, case, node, samples):
    ranks = samples(1, 2) if case in TWO_RANKS else 1
    settings = [*TRAINERS[trainer](), *reference.SETTINGS, *CASES[case], f"hardware.gpus_per_node={ranks}"]
    reference.write_task()
    # Megatron's one difference here: its advantages are larger by this factor, as it takes the population's std.
    scale = math.sqrt(task.GROUP / (task.GROUP - 1)) if trainer == "megatron" else 1
    beta = job(*reference.SETTINGS, *CASES[case]).run.algorithm.kl_beta
    same = (*CASES[case], f"algorithm.kl_beta={beta / scale}", f"optim.grad_clip={1 / scale}")
    exact = reference.embedded(*same)
    folder = node.train(*settings, *variables(RIG_SCRIPTED=1))
    found = Outcome.of(folder, task.weights_of(node.export(folder, "model")))
    distance, limit = found.distance_to(exact), tolerance(same, exact)
    norms = [row["grad_norm"] / expected["grad_norm"] for row, expected in zip(found.rows, exact.rows, strict=True)]
    print(f"\n{trainer} {case}: distance {distance:.3f}; tolerance {limit:.3f}; gradient norms", *norms)
    assert [row["response_tokens"] for row in found.rows] == [row["response_tokens"] for row in exact.rows]
    assert distance < limit
    # Adam hides a loss that is off by a constant factor.
    assert norms[0] == pytest.approx(scale, rel=limit)
