"""Successive halving: here, and on a real SLURM, left alone and interrupted."""

import contextlib
import math
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from rlrun.launch.halving import Score, best_first, score_at, standing
from rlrun.runtime.limits import WAITING, SweepLimits
from rlrun.runtime.metrics import read_rows, write_rows
from rlrun.runtime.state import State, read_state, write_state
from rlrun.store.folder import RunFolder, find_runs
from rlrun.store.freeze import freeze, load_job
from tests.helpers import TINY, plan, untimed_rows, wait_until
from tests.launch.cluster import COUNTER, RLRUN, own_processes, release, starts, variables
from tests.store.saving import save

heavy = pytest.mark.heavy

SCORED = (*COUNTER, *variables(SCORES=1), "run.steps=8", "sweep.halving=2", "sweep.min_steps=2")
HALVING = (*SCORED, "algorithm.kl_beta=0.2,0.4,0.6,1")
END = {0.2: ("stopped", 2), 0.4: ("stopped", 4), 0.6: ("done", 8), 1: ("stopped", 2)}
"""A beta of 1 would end best, but is last at step 2."""


def runs(root="outputs"):
    return {
        (run.algorithm.kl_beta, run.run.seed): folder for folder in find_runs(Path(root)) for run in [folder.read().run]
    }


def ending(root="outputs", seed=0):
    """Each setting's state and checkpoint, once it is seen that each step is kept once."""
    found = {beta: folder for (beta, own), folder in runs(root).items() if own == seed}
    for folder in found.values():
        assert [row["step"] for row in folder.rows() if row["step"]] == list(range(1, folder.saved_step() + 1))
    return {beta: (folder.state().state, folder.saved_step()) for beta, folder in found.items()}


def attempts():
    return {key: len(starts(folder.path)) for key, folder in runs().items()}


def test_settings_are_ranked_by_their_seeds_mean_and_then_by_the_training_reward():
    scores = [
        [Score(0.9), None],
        [Score(0.1), Score(0.5)],
        [Score(0.3, 1), Score(0.3, 1)],
        [None, None],
        [Score(0.4)] * 2,
    ]
    assert best_first(scores) == [4, 2, 1, 0, 3]


def test_the_ranking_does_not_depend_on_the_order_of_the_settings():
    draw = random.Random(0)
    for _ in range(100):
        scores = [[draw.choice([None, Score(draw.random())]), Score(draw.random())] for _ in range(9)]
        shuffled = draw.sample(scores, 9)
        assert [scores[at] for at in best_first(scores)] == [shuffled[at] for at in best_first(shuffled)]


def test_a_score_between_two_evaluations_lies_on_their_line():
    rows = [{"step": 0, "eval_reward": 0.1}, {"step": 1, "reward": 1}, {"step": 4, "eval_reward": 0.9, "reward": 0}]
    assert (score_at(rows, 1), score_at(rows, 4)) == (pytest.approx((0.3, 1)), (0.9, 0.5))
    assert (score_at([{"step": 2, "eval_reward": math.nan}], 2), score_at([], 2)) == (None, None)


def planted(*scores, more=()):
    """A halving of these settings, each at the end of its first round with this score, or else failed."""
    betas = ",".join(map(str, range(len(scores))))
    planned = plan(*TINY, "run.steps=8", "sweep.halving=3", "sweep.min_steps=4", f"algorithm.kl_beta={betas}", *more)
    for run, score in zip(planned.runs, scores, strict=True):
        freeze(run.job, fresh=False, stop=WAITING)
        if score is None:
            write_state(run.job.directory, State("failed", 1, tries=1))
        else:
            write_rows(run.job.directory, [{"step": 4, "eval_reward": score}])
            save(run.job.directory, 4)
    return planned.limits.halving, [run.job.directory for run in planned.runs]


@pytest.mark.parametrize(("rule", "chosen"), [("entropy < 0.05", [1]), ("eval_reward > 0.4", [])])
def test_a_run_that_a_rule_stopped_keeps_its_place_only_if_it_was_for_doing_well(rule, chosen):
    halving, folders = planted(0, 0.45, 0.3, more=[f"run.stop_if={rule}"])
    write_rows(folders[0], [{"step": 2, "eval_reward": 0.5, "entropy": 0}])
    write_state(folders[0], State("stopped", 1, stopped_by="rule"))
    assert list(standing(halving).due) == [folders[index] for index in chosen]


def test_it_goes_on_with_the_runs_that_are_left_after_failures_and_a_deletion():
    halving, folders = planted(None, 0.9, 0.1)
    shutil.rmtree(folders[1])
    assert list(standing(halving).due) == [folders[2]]


def test_no_round_undoes_a_cancellation():
    halving, folders = planted(0.1, 0.9)
    (folders[1] / "cancel").touch()
    assert standing(halving).due == {}
    late = load_job(RunFolder(folders[1])).within(SweepLimits("file", {}, halving=halving), 8)
    assert (freeze(late, fresh=False), read_state(folders[1]).state) == ("finished", "cancelled")


def test_without_its_sweep_s_file_a_waiting_run_is_not_resumed(rlrun):
    planted(0.1, 0.9)
    result = rlrun("resume", "outputs")
    assert (result.status, "damaged-run-folder" in result.err) == (2, True)


@heavy
def test_a_halving_that_its_budget_halts_says_so_and_goes_on_with_more(train, rlrun, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = (*HALVING, "hardware=1gpu", *variables(HOLD_AT=4))
    assert train(*command, f"sweep.gpu_hours={15 / 3600}").status == 0
    assert "budget" in {folder.state().stopped_by for folder in runs().values()}
    assert (rlrun("status", "--watch").status, train(*command, f"sweep.gpu_hours={15 / 3600}").status) == (0, 0)
    release()
    assert (train(*command, "sweep.gpu_hours=1").status, ending()) == (0, END)


@heavy
def test_a_halving_trains_the_better_half_on_and_is_then_left_alone(train, rlrun):
    result = train(*HALVING, "sweep.seeds=2")
    assert (result.status, ending(), ending(seed=1)) == (0, END, END)
    assert runs()[0.4, 0].state().reason == "its halving dropped it at step 4, in place 2 of 2"
    before = attempts()
    assert (train(*HALVING, "sweep.seeds=2").status, attempts()) == (0, before)

    settings = rlrun("report", "--json").json["settings"]
    shown = [(one["values"]["algorithm.kl_beta"], one["dropped_at"]) for one in settings]
    assert shown == [(0.6, None), (0.4, 4), (0.2, 2), (1, 2)]
    assert (rlrun("resume", "outputs").status, attempts()) == (0, before)
    assert rlrun("resume", runs()[1, 0].path).status == 0
    assert ending() == END | {1: ("done", 8)}


@heavy
def test_a_wider_halving_ends_as_if_it_had_been_so_wide_from_the_start(train):
    assert train(*SCORED, "algorithm.kl_beta=0.4,0.6").status == 0
    assert ending() == {0.4: ("stopped", 2), 0.6: ("done", 8)}
    assert (train(*HALVING).status, ending()) == (0, END)


@heavy
@pytest.mark.parametrize("again", ["train", "resume"])
def test_a_killed_halving_comes_to_the_same_end(again, background, train, rlrun):
    command = (*HALVING, *variables(HOLD_AT=4))
    first = background(*command)
    wait_until(lambda: any(len(folder.rows()) == 3 for folder in runs().values()))
    os.killpg(first.pid, signal.SIGKILL)
    wait_until(lambda: not own_processes("runtime.pyz"))
    release()
    assert ((train(*command) if again == "train" else rlrun("resume", "outputs")).status, ending()) == (0, END)


@heavy
def test_a_halving_goes_on_without_a_cancelled_run_but_not_once_the_sweep_is_cancelled(background, rlrun):
    sweep = background(*HALVING, "launcher.max_parallel=4", *variables(HOLD_AT=4), "--detach")
    assert sweep.wait() == 0
    wait_until(lambda: len(runs()[0.6, 0].rows()) == 3 == len(runs()[0.4, 0].rows()))
    assert rlrun("cancel", "outputs").status == 0
    wait_until(lambda: not own_processes())
    assert [runs()[beta, 0].state().state for beta in (0.4, 0.6)] == ["cancelled"] * 2

    sweep = background(*HALVING, "launcher.max_parallel=4", *variables(HOLD_AT=4))
    wait_until(lambda: attempts()[0.6, 0] == 3)
    assert rlrun("cancel", runs()[0.6, 0].path).status == 0
    release()
    assert (sweep.wait(), runs()[0.4, 0].state().state, runs()[0.6, 0].state().state) == (0, "done", "cancelled")


@heavy
def test_where_most_runs_fail_nothing_is_chosen(train):
    result = train(*HALVING, *variables(CRASH_AT=2))
    assert (result.status, set(attempts().values())) == (1, {1})
    assert {folder.state().state for folder in runs().values()} == {"failed"}


@heavy
def test_under_a_decaying_schedule_the_winner_has_the_weights_of_a_run_that_never_paused(train):
    decaying = (*TINY, "run.steps=8", "optim.schedule=cosine", "run.eval_every=4")
    assert train(*decaying, "algorithm.kl_beta=0,5", "sweep.halving=2").status == 0
    assert sorted(ending().values()) == [("done", 8), ("stopped", 4)]
    ((beta, _), winner) = max(runs().items(), key=lambda item: item[1].saved_step())
    assert train(*decaying, f"algorithm.kl_beta={beta}", "run.root=straight").status == 0
    straight = Path("straight", winner.path.name)
    assert (read_state(winner.path).attempt, untimed_rows(winner.path)) == (2, untimed_rows(straight))
    assert (winner.path / "model/model.safetensors").read_bytes() == (straight / "model/model.safetensors").read_bytes()


@heavy
def test_on_slurm_the_rounds_follow_one_another_with_no_command_running(slurm):
    submitted = slurm.submit(*HALVING, "launcher=slurm")
    assert [run["state"] for run in submitted] == ["pending"] * 4
    slurm.drain()
    assert (ending(), attempts()) == (END, {(0.2, 0): 1, (0.4, 0): 2, (0.6, 0): 3, (1, 0): 1})


@heavy
def test_on_slurm_a_preemption_and_a_kill_between_rounds_change_nothing(slurm):
    command = (*HALVING, "launcher=slurm", *variables(HOLD_AT=2))
    waiting = slurm.on("login", *RLRUN, "train", *command, "--wait")
    with subprocess.Popen(waiting, stdout=subprocess.DEVNULL):
        wait_until(lambda: any(folder.rows() for folder in runs().values()))
        slurm.preempt()
        wait_until(lambda: max(attempts().values()) == 2, every=0.3)
        # Neither `train` nor the job that it queued is left to start the second round.
        (follower,) = wait_until(
            lambda: [line.split()[0] for line in slurm.queue("%i %j") if ".next." in line], every=0.3
        )
        slurm.ask("scancel", follower)
        trains = own_processes("rlrun train")
        for process in trains:
            process.suspend()
        release()
        slurm.drain()
        for process in trains:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    assert set(ending().values()) == {("stopped", 2)}
    slurm.submit(*command)
    slurm.submit(*command)
    slurm.drain()
    assert ending() == END


@heavy
def test_on_slurm_a_budget_holds_across_a_requeue(slurm):
    budget = 20 / 3600
    command = (*COUNTER, "launcher=slurm", "hardware=1x1h100", "run.exit_every=2", *variables(HOLD_AT=4))
    (run,) = slurm.submit(*command, f"sweep.gpu_hours={budget}", "--wait")
    (after,) = slurm.status()
    assert (run["state"], len(starts(run["dir"])), RunFolder(Path(run["dir"])).saved_step()) == ("stopped", 2, 2)
    assert (after["gpu_hours"] >= budget, [row["step"] for row in read_rows(Path(run["dir"]))]) == (True, [1, 2, 3])
