"""Given the same rollouts, each real trainer changes the weights as the embedded trainer does."""

import itertools

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rlrun.backends.support import TRAINED
from rlrun.config.keys import DEFAULTS
from tests.helpers import ROOT, findings, job
from tests.training import reference, task
from tests.training.reference import Outcome, advantage_scale
from tests.training.trainers import TRAINERS

pytestmark = pytest.mark.heavy

CASES = {
    # The embedded trainer has no critic.
    **{one.stem: (f"algorithm={one.stem}",) for one in sorted(ROOT.glob("conf/algorithm/*.yaml")) if one.stem != "ppo"},
    # No preset has a KL term in its loss. This is the GRPO paper's form, with a beta that shows within three steps.
    "grpo-kl": ("algorithm=grpo", "algorithm.kl_beta=0.2", "algorithm.loss_aggregation=sequence_mean"),
}
SEEDS = {"cispo": 0, "dapo": 3, "dr_grpo": 5, "grpo": 4, "gspo": 1, "reinforce_pp": 0, "rloo": 5, "grpo-kl": 2}
"""Of scripts in which no ratio comes within MARGIN of the clamp. One token rounded across it weighs as a wrong eps."""
MARGIN = 0.006
BF16_STEP = 2**-6
"""Between neighbouring log-probabilities from -2 to -4."""
REFUSED = {
    "verl": (),
    "skyrl": (),
    "slime": ("dr_grpo", "rloo"),
    "megatron": ("cispo", "dr_grpo", "gspo", "reinforce_pp", "rloo"),
}
QUICK = {("verl", "grpo-kl")}
TWO_RANKS = {"grpo-kl", "dapo"}
"""Under --full, these cases have two data-parallel ranks."""
PAUSE = 2
RESUMED = (*CASES["grpo-kl"], "algorithm.minibatches=1", f"run.steps={2 * PAUSE}")
"""With one update a step every ratio is 1, far from the clamp."""


@pytest.fixture
def scripted(case, monkeypatch):
    monkeypatch.setenv("RIG_SCRIPTED", str(SEEDS[case]))
    reference.write_task()


@pytest.fixture
def scripted_twice(monkeypatch):
    monkeypatch.setenv("RIG_SCRIPTED", "0")
    monkeypatch.setenv("RIG_PERIOD", str(PAUSE * task.SAMPLES))
    reference.write_task()


def tolerance(settings, exact):
    """Twice what rounding alone does: a framework rounds in more places than the embedded trainer, and in others."""
    return 2 * reference.embedded(*settings, precision="bf16").distance_to(exact)


def settings_on(trainer, settings):
    """The KL term and the gradient's limit grow with the advantages."""
    scale, beta = advantage_scale(trainer), job(*reference.SETTINGS, *settings).run.algorithm.kl_beta
    scaled = (f"algorithm.kl_beta={beta * scale}", f"optim.grad_clip={scale}")
    return [*TRAINERS[trainer](), *reference.SETTINGS, *settings, *scaled]


@pytest.mark.parametrize("trainer", REFUSED)
def test_only_refused_cases_are_left_out(trainer):
    run = ("model=qwen3_4b", "env=math", f"backend={trainer}")
    assert tuple(case for case in CASES if findings(*run, *CASES[case], code="unsupported")) == REFUSED[trainer]


def test_the_support_table_claims_only_keys_that_are_set_here():
    reference.write_task()
    runs = [job(*reference.SETTINGS, *case).run for case in CASES.values()]
    assert [key for key in TRAINED if all(run.value(key) == DEFAULTS[key] for run in runs)] == []


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case != "grpo-kl")) for case in CASES])
def test_a_wrong_setting_is_further_off_than_rounding(case, scripted):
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
    assert min(exact.margins) > MARGIN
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
def test_the_same_rollouts_give_the_same_weights(trainer, case, scripted, node, samples):
    ranks = samples(1, 2) if case in TWO_RANKS else 1
    folder = node.train(*settings_on(trainer, CASES[case]), f"hardware.gpus_per_node={ranks}")
    exact = reference.embedded(*CASES[case])
    found = Outcome.of(folder, task.weights_of(node.export(folder, "model")))
    distance, limit = found.distance_to(exact), tolerance(CASES[case], exact)
    if trainer == "megatron" and distance > limit:  # Its log-probabilities are bf16, so MARGIN is not enough.
        near = [at for at, margin in enumerate(exact.margins) if margin < BF16_STEP]
        distance = min(found.distance_to(reference.embedded(*CASES[case], flipped=at)) for at in [None, *near])
    norms = [row["grad_norm"] / expected["grad_norm"] for row, expected in zip(found.rows, exact.rows, strict=True)]
    print(f"\n{trainer} {case}: distance {distance:.3f}; tolerance {limit:.3f}; gradient norms", *norms)
    assert [row["response_tokens"] for row in found.rows] == [row["response_tokens"] for row in exact.rows]
    assert distance < limit
    # Adam hides a loss that is off by a constant factor.
    assert norms[0] == pytest.approx(advantage_scale(trainer), rel=limit)


def test_a_lost_optimiser_state_is_further_off_than_rounding(scripted_twice):
    exact, updates = reference.embedded(*RESUMED), itertools.count()

    def forget(optimizer, *_):
        if next(updates) == PAUSE:
            optimizer.state.clear()

    with register_optimizer_step_pre_hook(forget):
        distance = reference.embedded(*RESUMED).distance_to(exact)
    print(f"\nlost optimiser state: distance {distance:.3f}")
    assert distance > tolerance(RESUMED, exact)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", REFUSED)
def test_a_resumed_run_gives_the_weights_of_an_unbroken_one(trainer, scripted_twice, node):
    settings = settings_on(trainer, RESUMED)
    folder = node.train(*settings, f"run.steps={PAUSE}")
    assert node.train(*settings) == folder
    found, exact = Outcome.of(folder, task.weights_of(node.export(folder, "model"))), reference.embedded(*RESUMED)
    distance, limit = found.distance_to(exact), tolerance(RESUMED, exact)
    print(f"\n{trainer} resumed: distance {distance:.3f}; tolerance {limit:.3f}")
    assert [row["response_tokens"] for row in found.rows] == [row["response_tokens"] for row in exact.rows]
    assert distance < limit
    # A reference model that was taken from the checkpoint would make this 0.
    assert found.rows[PAUSE]["kl"] > exact.rows[PAUSE]["kl"] / 2
