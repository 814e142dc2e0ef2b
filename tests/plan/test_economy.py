"""Planning a halving, stop rules and a budget, and estimating the cost."""

import itertools
import random

import pytest

from rlrun.plan.halving import first_round, rounds_of
from rlrun.runtime.limits import Halving
from rlrun.runtime.metrics import write_rows
from rlrun.runtime.state import State, write_state
from rlrun.store.freeze import freeze
from tests.helpers import TINY, findings, fixed, job, plan, the_error, write, write_site
from tests.store.saving import stored

GRID = (*TINY, "algorithm.kl_beta=0,0.1,1", "algorithm.group_size=2,4,8", "optim.lr=1e-3,2e-3,3e-3")
TWO = (*TINY, "algorithm.kl_beta=0,0.1")


def test_27_settings_take_three_rounds_and_keep_their_ids(train):
    command = (*GRID, "run.steps=90", "sweep.halving=3")
    found = train(*command, "--dry-run", "--json").json
    assert found["halving"] == {"steps": [10, 30, 90], "settings": [27, 9, 3]}
    assert {(run["config"]["run"]["eval_every"], run["config"]["run"]["save_every"]) for run in found["runs"]} == {
        (10, 10)
    }
    assert [run["id"] for run in found["runs"]] == [run.job.id for run in plan(*GRID, multirun=True).runs]
    # (27 x 10 + 9 x 20 + 3 x 60) / (27 x 90)
    assert (
        "27 settings to step 10, then 9 to step 30, then 3 to step 90, by eval_reward: 26%"
        in train(*command, "--dry-run").out
    )


def test_rounds_grow_by_the_factor_and_each_has_a_choice_to_make():
    draw = random.Random(0)
    for _ in range(500):
        settings, factor, steps = draw.randint(2, 300), draw.randint(2, 5), draw.randint(10, 2_000)
        rounds = rounds_of(
            settings, factor, first_round(settings, factor, steps, draw.choice([[], [4, 5], [20]])), steps
        )
        halving = Halving(factor, rounds, [[]] * settings)
        assert (rounds[-2] < rounds[-1] == steps, halving.sizes[-2] > 1) == (True, True)
        assert all(later == factor * step for step, later in itertools.pairwise(rounds[:-1]))
        assert all(later == halving.kept(size) for size, later in itertools.pairwise(halving.sizes))
        trained = sum(
            size * (end - start) for size, start, end in zip(halving.sizes, [0, *rounds], rounds, strict=False)
        )
        assert halving.steps_after(0) * settings == pytest.approx(trained)


def test_a_file_may_ask_for_them_and_null_takes_that_back():
    write("conf/sweep/cheap.yaml", "{defaults: [kl_beta], halving: 2, min_steps: 25, gpu_hours: 1.5}")
    limits = plan(*TINY, "sweep=cheap").limits
    assert (limits.halving.rounds, limits.halving.sizes, limits.gpu_hours) == ([25, 50, 100], [4, 2, 1], 1.5)
    assert plan(*TINY, "sweep=cheap", "sweep.halving=null", "sweep.gpu_hours=null").limits is None


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ((*TWO, "sweep.halving=1"), "at least 2"),
        ((*TWO, "sweep.halving=2,3"), "one whole number"),
        ((*TWO, "sweep.min_steps=5"), "sweep.halving=3"),
        ((*TWO, "sweep.halving=2", "sweep.min_steps=100"), "sweep.min_steps=50"),
        ((*TWO, "sweep.halving=2", "run.steps=1"), "shorter than the runs"),
        ((*TWO, "sweep.halving=2", "run.steps=0"), "has no count of steps"),
        ((*TINY, "sweep.halving=2", "sweep.seeds=3"), "Seeds are no settings"),
        ((*TINY, "sweep.halving=2", "algorithm.prompts_per_step=8,16", "run.epochs=1"), "from 50 to 100 steps"),
        (("model=tiny", "env=copy,pick", "run.steps=8", "sweep.halving=2"), "differ in their reward or their held-out"),
        ((*TINY, "env.reward=exact_match,countdown", "sweep.halving=2"), "differ in their reward"),
        *(((*TWO, f"sweep.gpu_hours={value}"), "one number above 0") for value in (0, -1, "4h", "inf", "nan", "true")),
        ((*TINY, "run.stop_if=entrpy < 1"), "Did you mean entropy?"),
        ((*TINY, "run.stop_if=entropy is low"), "a rule is METRIC < NUMBER"),
    ],
)
def test_what_cannot_work_is_refused(overrides, words):
    assert words in the_error(*overrides).message


@pytest.mark.parametrize("rule", ["kl > 1", "reward < 1 for 100", "eval_reward < 1 for 4 after 20"])
def test_a_rule_that_cannot_act_is_pointed_out(rule):
    assert [found.keys for found in findings(*TINY, f"run.stop_if={rule}", code="no-effect")] == [("run.stop_if",)]


def test_rules_are_not_in_the_id_and_a_budget_needs_gpus():
    assert job(*TINY, 'run.stop_if=["entropy < 0.05 for 5","reward/format<0.5"]').id == job(*TINY).id
    fixed("no-effect", *TWO, "sweep.gpu_hours=1")


def test_a_site_s_limit_counts_every_round_and_is_met_by_a_budget():
    write_site("limits: {gpu_hours: 35}")
    timed = (*GRID, "hardware=1gpu", "launcher=slurm", "launcher.time=1h")
    assert findings(*timed, code="over-gpu-hours", multirun=True) == []
    assert "39 GPU-hours in 39 allocations" in findings(*timed, "sweep.halving=3", code="over-gpu-hours")[0].message
    assert findings(*timed, "sweep.halving=3", "sweep.gpu_hours=35", code="over-gpu-hours") == []


def test_the_plan_estimates_from_earlier_runs_of_the_same_shape(train):
    shape = (*TINY, "hardware=1x1h100")
    for seed, (state, seconds) in enumerate([("done", 3600), ("done", 7200), ("stopped", 36_000), ("failed", 10**6)]):
        earlier = job(*shape, f"run.seed={seed}")
        freeze(earlier, fresh=False)
        write_rows(earlier.directory, [{"step": 100}])
        write_state(earlier.directory, State(state, 1, seconds=seconds))
    later = (*shape, "optim.lr=0.1", "run.steps=300")
    assert "about 6 GPU-hours, going by 3 earlier runs of the same shape" in train(*later, "--dry-run").out
    runs = plan(*later, "algorithm.group_size=8,16", multirun=True).runs
    assert [run.expected_gpu_hours for run in runs] == [pytest.approx(6), None]
    runs = plan(*later, "algorithm.kl_beta=0,1", "sweep.halving=2", "sweep.min_steps=100").runs
    assert sum(run.expected_gpu_hours for run in runs) == pytest.approx(0.02 * (100 + 300))


def test_a_round_ends_where_earlier_runs_were_evaluated():
    stored("algorithm.kl_beta=0.1", "algorithm.group_size=2", "optim.lr=1e-3", saved=[20])
    wider = (*GRID, "run.steps=90", "sweep.halving=3")
    assert plan(*wider).limits.halving.rounds == [20, 90]
    assert fixed("bad-sweep", *wider, "sweep.min_steps=10").fix == ("sweep.min_steps=20",)
    assert plan(*wider, fresh=True).limits.halving.rounds == [10, 30, 90]


@pytest.mark.parametrize(("more", "intervals"), [((), (5, 5)), (["sweep.min_steps=37"], (37, 37))])
def test_no_interval_becomes_much_shorter_than_was_asked(more, intervals):
    run = (
        plan(*TWO, "run.steps=111", "sweep.halving=3", "run.eval_every=5", "run.save_every=4", *more)
        .runs[0]
        .job.run.run
    )
    assert (run.eval_every, run.save_every) == intervals
