"""Comparing at equal cost, and what a report advises."""

import shlex

import pytest

from rlrun.runtime.limits import Limits
from rlrun.runtime.state import State, write_state
from rlrun.store.freeze import freeze
from rlrun.store.sweeps import sweeps_of
from tests.helpers import plan
from tests.report.planting import plant, rewrite
from tests.store.saving import save


@pytest.fixture
def report(rlrun):
    return lambda *arguments: rlrun("report", *arguments)


def curve(final, steps=8, **more):
    return [
        {"step": step, "eval_reward": final * step / steps, **(more if step else {})} for step in range(0, steps + 1, 2)
    ]


def means(result):
    return {setting["values"]["algorithm.group_size"]: setting["mean"] for setting in result.json["settings"]}


def test_a_larger_group_leads_at_equal_steps_and_trails_at_equal_samples(report):
    small, large = plant("algorithm.group_size=4,32", steps=8)
    rewrite(small, curve(0.4))
    rewrite(large, curve(0.8))
    (note,) = report("--json").json["findings"]
    assert "from 512 to 4,096 samples a run. By eval_reward at 512 samples a run, #2 comes first" in note["message"]
    # 512 samples are eight steps of 16 x 4, and one of 16 x 32.
    equal = report("--by", "samples", "--json", "--html", "page.html")
    assert (means(equal), equal.json["measure"]["cost"]) == (pytest.approx({4: 0.4, 32: 0.1}), 512)
    assert [found["code"] for found in equal.json["findings"]] == ["rough-score"]
    assert means(report("--by", "samples", "--at", "1024", "--json")) == {32: 0.2, 4: None}


def test_gpu_hours_are_those_of_the_steps_and_the_total_has_all_attempts(report):
    small, large = plant("algorithm.group_size=4,32", "hardware=1gpu", steps=8)
    rewrite(small, curve(0.4, seconds=900.0))
    rewrite(large, curve(0.8, seconds=1200.0))
    write_state(small, State("done", 3, seconds=36_000))
    found = report("--by", "gpu_hours", "--json")
    assert (means(found), found.json["measure"]["cost"]) == (pytest.approx({4: 0.4, 32: 0.6}), 2)
    assert "and 10 GPU-hours" in report().out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--by gpu_hours", "Try --by samples"),
        ("--at 5", "add --by"),
        ("--by samples --step 2", "--at"),
        ("--by samples --at nan", "above 0"),
    ],
)
def test_a_cost_that_cannot_be_compared_is_refused(flags, words, report):
    plant("algorithm.group_size=4,8")
    result = report(*flags.split())
    assert (result.status, words in " ".join(result.err.split())) == (2, True)


def test_an_interval_ends_where_the_metric_does(report):
    plant("run.seed=0,1,2", score=lambda run: (0.8, 1, 1)[run.run.seed])
    (setting,) = report("--json").json["settings"]
    assert (setting["low"], setting["high"], setting["scores"]) == (
        pytest.approx(0.9333 - 4.303 / 15, abs=1e-3),
        1,
        [0.8, 1, 1],
    )


def test_the_commands_for_more_seeds_add_them_to_the_sweep(report):
    def score(run):
        return {0: 0.1, 0.1: 0.5, 1: 0.52}[run.algorithm.kl_beta] + run.run.seed / 100

    folders = plant("algorithm.kl_beta=0,0.1,1", "run.seed=0,1,2", score=score)
    verdict = report("--json").json["verdict"]
    assert "too few seeds" in verdict["message"]
    for command in verdict["commands"]:
        _, _, record, _, *overrides = shlex.split(command)
        for run in plan(*overrides, multirun=True, from_run=record).runs:
            freeze(run.job, fresh=False)
            rewrite(run.job.directory, curve(score(run.job.run), 4))
    after = report(sweeps_of(folders[0])[0].id, "--json").json
    assert [setting["seeds"] for setting in after["settings"]] == [verdict["seeds_needed"]] * 2 + [3]
    assert (after["verdict"]["seeds_needed"] or 99) > verdict["seeds_needed"] or after["verdict"]["outcome"] == "winner"


def test_the_leader_s_best_saved_step_is_named(report):
    _, _, first, second = plant("algorithm.kl_beta=0,1", "run.seed=0,1", score=lambda run: run.algorithm.kl_beta / 2)
    rewrite(second, [{"step": step, "eval_reward": score} for step, score in ((1, 0.99), (2, 0.9), (4, 0.4))])
    for folder, step in ((first, 4), (second, 2), (second, 4)):
        save(folder, step)
    assert f"  rlrun export outputs/{second.name}@2 models/{second.name}\n" in report().out


def test_a_lone_finalist_that_was_behind_is_not_said_to_lead(report):
    folders = plant("algorithm.kl_beta=0,1", "run.seed=0,1,2", score=lambda run: 0.9 + run.run.seed / 100)
    for seed, folder in enumerate(folders[3:]):
        rewrite(folder, curve(0.1 + seed / 100, 2))
        write_state(folder, State("stopped", 1, stopped_by="halving"))
        Limits(until=2).write(folder)
    assert "leads #2 by 0.345" in report("--json").json["verdict"]["message"]
    assert "it was behind #2 by 0.345 at step 2" in report("--json", "--minimize").json["verdict"]["message"]
