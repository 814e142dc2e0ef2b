import csv
import io
import math
import random
import shutil
from pathlib import Path

import pytest

from rlrun.cli.commands import report as command
from rlrun.launch.base import JobStatus
from rlrun.launch.registry import SCHEDULERS
from rlrun.probe.needs import Extra
from rlrun.report.export import write_csv
from rlrun.runtime.state import Submission, write_submission
from tests.helpers import write
from tests.report.planting import plant, plant_grid, rename, rewrite

BY_STEP = {"by": None, "cost": None}


@pytest.fixture
def report(rlrun):
    return lambda *arguments: rlrun("report", *arguments)


def lines(result):
    return [" ".join(line.split()) for line in result.out.splitlines()]


def caveats(result):
    return {finding["code"]: set(finding["runs"]) for finding in result.json["findings"]}


def ramp(steps):
    return [{"step": step, "eval_reward": step} for step in range(steps + 1)]


def test_a_planted_effect_is_found(report):
    plant_grid(0.2)
    shown = lines(report())
    # A deviation of 0.01 over three seeds: 4.303 x 0.01 / sqrt(3) = 0.025, and for a lead 2.999 x 0.01 x sqrt(2/3).
    assert shown[:2] == [
        "12 runs in 4 settings: 12 done. They took 4,608 samples.",
        "Ranked by eval_reward at step 4, highest first: the mean over seeds, with its 95% interval.",
    ]
    assert shown[3:6] == [
        "# group_size kl_beta eval_reward seeds by seed samples",
        "1 8 0.01 0.900 (0.875 to 0.925) 3 0.890 0.900 0.910 512",
        "2 8 0 0.700 (0.675 to 0.725) 3 0.710 0.690 0.700 512",
    ]
    assert shown[9].startswith("A clear winner. #1 (group_size=8 kl_beta=0.01) leads #2 by 0.200 ± 0.024")
    assert shown[12].startswith("group_size 4 -> 8 +0.300 ±")
    assert shown[12].endswith("clear 6 pairs")


def test_no_effect_is_within_noise(report):
    plant_grid(0)
    text, found = report().out, report("--json").json
    assert text.count("within noise") == 3
    assert found["verdict"]["outcome"] == "within_noise"
    assert [effect["clear"] for effect in found["effects"]] == [False, False]


def test_json_has_the_ranking_and_its_runs(report):
    folders = plant_grid(0.2)
    found = report("--json", "--minimize", "--metric", "eval_reward", "--window", "3").json
    assert found["measure"] == {"metric": "eval_reward", "step": 4, "window": 3, "minimize": True} | BY_STEP
    worst = found["settings"][-1]
    assert worst["values"] == {"algorithm.group_size": 8, "algorithm.kl_beta": 0.01}
    assert worst["runs"] == [folder.name for folder in folders[-3:]]
    # Steps 2, 3 and 4 of a straight line average 3/4 of its end.
    assert (worst["mean"], worst["high"]) == pytest.approx((0.675, 0.75 * (0.9 + 0.04303 / math.sqrt(3))), abs=1e-5)


def test_one_seed_gives_no_interval_and_no_verdict(report):
    plant("algorithm.group_size=4,8", score=lambda run: run.algorithm.group_size / 10)
    text = report().out
    assert "No verdict" in text
    assert "run.seed=0,1,2" in text
    assert "±" not in text


def test_a_sweep_is_reported_alone_by_its_name(report):
    plant("optim.lr=0.5")
    folders = plant("sweep=kl_beta")
    assert {run["id"] for run in report("kl_beta", "--json").json["runs"]} == {folder.name for folder in folders}


def test_runs_in_progress_are_compared_at_a_step_that_most_have_reached(report):
    folders = plant("run.seed=0,1,2,3,4", steps=10)
    for folder, reached in zip(folders, (9, 7, 6, 1, -1), strict=True):
        rewrite(folder, ramp(reached), "pending")
    found = report("--json")
    assert found.json["measure"]["step"] == 6
    assert (found.json["settings"][0]["mean"], found.json["settings"][0]["seeds"]) == (6, 3)
    names = [folder.name for folder in folders]
    assert caveats(found) == {"not-there-yet": set(names[3:]), "went-further": set(names[:2])}
    assert "1 6.000 (6.000 to 6.000) 3 of 5 6.000 6.000 6.000 - -" in lines(report())


def test_finished_runs_of_unequal_length_share_a_step_unless_asked(report):
    short, *longer = plant("algorithm.group_size=2,4,8", steps=9)
    rewrite(short, ramp(3))
    for folder in longer:
        rewrite(folder, ramp(9))
    assert [setting["mean"] for setting in report("--json").json["settings"]] == [3, 3, 3]
    at_end = report("--json", "--step", "end")
    assert [setting["mean"] for setting in at_end.json["settings"]] == [9, 9, 3]
    assert list(caveats(at_end)) == ["different-steps", "costs-differ"]
    assert caveats(report("--json", "--step", "5"))["no-score"] == {short.name}


def test_a_run_that_evaluated_at_other_steps_is_not_said_to_have_ended_badly(report):
    *others, sparse = plant("algorithm.group_size=2,4,8")
    for folder in others:
        rewrite(folder, ramp(2))
    rewrite(sparse, [{"step": 0, "eval_reward": 0.1}, {"step": 4, "eval_reward": 0.9}])
    assert f"no eval_reward at step 2, though scored at a later step: 1 run ({sparse.name})" in report().out


def test_nan_a_torn_line_and_a_failure_are_named_and_break_nothing(report):
    *_, torn, failed, diverged = plant_grid(0.2)
    with (torn / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "eval_rew')
    rewrite(failed, ramp(1), "failed", "exit status 1")
    write(failed / "logs" / "attempt-001.log", "CUDA out of memory")
    rewrite(diverged, [*ramp(3), {"step": 4, "eval_reward": math.nan, "loss": 10**400}])
    found = report("--json")
    assert "NaN" not in found.out
    assert found.json["measure"]["step"] == 4
    assert caveats(found) == {
        "run-failed": {failed.name},
        "no-score": {failed.name, diverged.name},
        "costs-differ": set(),
    }
    assert found.json["verdict"]["outcome"] == "one_seed"
    assert f"1 run ({failed.name}) failed: exit status 1; likely cause: out of GPU memory." in report().out


def test_a_cluster_job_that_died_without_a_word_is_listed_as_failed(report, monkeypatch):
    (folder,) = plant()
    rewrite(folder, ramp(1), "running")
    write_submission(folder, Submission("slurm", "ticket", "cluster", "user", job_id="7"))
    monkeypatch.setattr(SCHEDULERS["slurm"], "query", lambda submissions: [JobStatus("gone")])
    assert caveats(report("--json")) == {"run-failed": {folder.name}}


def test_a_winner_that_lost_a_seed_says_so(report):
    rewrite(plant_grid(0.2)[-1], [], "cancelled")
    assert "That leaves out 1 of its 3 seeds." in report().out


def test_runs_without_metrics_are_still_listed(report):
    for folder in plant("algorithm.group_size=4,8"):
        rewrite(folder, [], "pending")
    found = report("--html", "page.html")
    assert found.status == 0
    assert {"1 4 - 0 of 1", "2 8 - 0 of 1", "No verdict. No run has a score."} <= set(lines(found))


def test_the_training_reward_stands_in_where_only_step_0_was_evaluated(report):
    rewrite(*plant(), [{"step": 0, "eval_reward": 0.1}, {"step": 1, "reward": 0.3}])
    assert report("--json").json["measure"] == {"metric": "reward", "step": 1, "window": 1, "minimize": False} | BY_STEP


def test_a_folder_that_was_set_aside_is_no_second_seed(report):
    (folder,) = plant()
    old = shutil.copytree(folder, folder.with_name(f"{folder.name}.old1"))
    rewrite(old, ramp(9))
    found = report("--json")
    score, cost = {"seeds": 1, "mean": 0.5, "low": None, "high": None}, {"samples": 4 * 128, "gpu_hours": 0}
    runs = {"runs": [folder.name], "scores": [0.5], "dropped_at": None}
    assert found.json["settings"] == [{"values": {}} | score | cost | runs]
    assert caveats(found) == {"repeated-run": {old.name}}


def test_runs_whose_backend_changes_the_maths_or_the_grader_are_listed(report):
    verl, megatron = plant("backend=verl,megatron", base=("model=qwen3_8b", "env=gsm8k", "env.reward=null"))
    found = report("--json")
    assert "backend" in found.json["varied"]
    assert caveats(found)["order-differs"] == {megatron.name}
    graded = [finding["runs"] for finding in found.json["findings"] if finding["code"] == "reward-differs"]
    assert sorted(graded) == sorted([[verl.name], [megatron.name]])
    assert "different-tasks" not in caveats(found)
    assert caveats(report(megatron, "--json")) == {}


def test_scores_from_different_envs_are_not_compared_in_silence(report):
    plant()
    plant(base=("env=pick",))
    assert "different-tasks" in caveats(report("--json"))


@pytest.mark.parametrize(
    ("per", "rows", "column"), [("run", 12, "score"), ("setting", 4, "mean"), ("step", 60, "eval_reward")]
)
def test_csv_has_a_row_for_each(report, per, rows, column):
    plant_grid(0.2)
    table = list(csv.DictReader(io.StringIO(report("--csv", "--per", per).out)))
    assert len(table) == rows
    best = max(table, key=lambda row: float(row[column]))
    assert (best["algorithm.group_size"], best["algorithm.kl_beta"]) == ("8", "0.01")


def test_names_stay_text_in_the_csv_and_the_terminal(report):
    formula, script = plant("+env.variables.MODE='=2+2','<script>'", score=lambda run: -1)
    rename(formula, "=1+1")
    rename(script, '<script>alert("a,b")</script>\n')
    rewrite(script, [{"step": 4, "eval_reward": -1, "@SUM(A1)": 2}], "failed", "\x1b[2Jgone")
    table = {row["id"]: row for row in csv.DictReader(io.StringIO(report("--csv").out))}
    assert [table[formula.name][key] for key in ("name", "env.variables.MODE", "score")] == ["'=1+1", "'=2+2", "-1.0"]
    assert table[script.name]["name"] == '<script>alert("a,b")</script>\n'
    assert table[script.name]["'@SUM(A1)"] == "2"
    assert "\\x1b[2Jgone" in report().out
    assert {run["name"] for run in report("--json").json["runs"]} > {"=1+1"}


def test_any_text_survives_the_csv_and_starts_no_formula(samples):
    draw = random.Random(0)
    texts = ["".join(draw.choices('=+-@\t\r\n ,;"a1é', k=draw.randint(0, 6))) for _ in range(samples(500, 20_000))]
    stream = io.StringIO(newline="")
    write_csv([{"text": text, "number": -1} for text in texts], stream)
    stream.seek(0)
    for text, (cell, number) in zip(texts, list(csv.reader(stream))[1:], strict=True):
        assert (cell.removeprefix("'"), number) == (text, "-1")
        assert not cell.lstrip().startswith(tuple("=+-@"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--metric", "rewrd"], "Did you mean reward?"),
        (["--step", "99"], "Try --step 4."),
        (["--step", "last"], "neither a whole number nor `end`"),
        (["--window", "0"], "at least 1"),
        (["--per", "step"], "add --csv"),
        (["--html", "grpo_grid"], "--html report.html"),
        (["--html", "file/page.html"], "cannot be written"),
        (["--root", "empty"], "no run to report on"),
        (["nothing"], "no run or sweep"),
    ],
)
def test_bad_input_is_refused_with_a_fix(report, arguments, words):
    plant()
    Path("file").touch()
    found = report(*arguments)
    assert (found.status, found.out) == (2, "")
    assert words in found.err


def test_csv_and_json_cannot_share_the_output(report):
    found = report("--csv", "--json")
    assert (found.status, found.json["findings"][0]["code"]) == (2, "usage")


def test_only_the_page_needs_the_extra(report, monkeypatch):
    plant()
    monkeypatch.setattr(command, "PLOTS", Extra("plots", ("not_installed",)))
    assert "pip install '.[plots]'" in report("--html", "page.html").err
    assert report().status == 0


def test_no_mess_of_metrics_breaks_any_output(report, samples):
    folders, draw = plant("algorithm.dual_clip=null,3", "algorithm=grpo,rloo", "run.seed=0,1"), random.Random(0)
    values = [0, -1, 1e-300, 1e99, 1e308, math.nan, -math.inf, None, "0.5", True, [1], 0.25, 0.25, 0.7]
    for trial in range(samples(10, 100)):
        for folder in folders:
            steps = draw.choices([0, 1, 2, 2, 3, -1, 1.5, "2", math.nan], k=draw.randint(0, 6))
            rows = [{"step": step, "reward": draw.choice(values), "id": draw.choice(values)} for step in steps]
            rewrite(folder, rows, draw.choice(["done", "done", "failed", "running", "pending", "cancelled"]))
        flags = draw.choice([[], ["--step", "end"], ["--window", "2", "--minimize"]])
        found = report("--json", *flags, *(["--html", "page.html"] if trial % 10 == 0 else []))
        assert "NaN" not in found.out
        assert "Infinity" not in found.out
        # Every run either counts or is named as left out.
        left_out = caveats(found).get("no-score", set()) | caveats(found).get("not-there-yet", set())
        scored = {run["id"] for run in found.json["runs"] if run["score"] is not None}
        assert sorted([*scored, *left_out]) == sorted(folder.name for folder in folders)
        assert report(*flags).status == report("--csv", "--per", "step").status == 0
