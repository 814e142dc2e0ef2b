"""Stop rules, budgets and --detach, on this machine."""

import json
import os
from pathlib import Path

import pytest

from rlrun.runtime.metrics import read_rows
from rlrun.runtime.state import read_state
from rlrun.store.folder import RunFolder
from tests.helpers import TINY, job, untimed_rows, wait_until
from tests.launch.cluster import COUNTER, own_processes, release, starts, variables

pytestmark = pytest.mark.heavy

SCORED = (*COUNTER, *variables(SCORES=1), "run.eval_every=2")
RULE = 'run.stop_if=["entropy < 0.4 for 3"]'


def by_seed(rlrun):
    return sorted(rlrun("status", "--json").json["runs"], key=lambda run: run["name"])


def test_a_rule_stops_a_trainer_that_cannot_be_asked_to_save_and_resume_goes_on(train, rlrun):
    command = (*SCORED, RULE, *variables(HOLD_AT=6))
    result = train(*command)
    (run,) = by_seed(rlrun)
    # The entropy is under 0.4 from step 3 on.
    assert (result.status, run["state"], run["step"], RunFolder(Path(run["dir"])).saved_step()) == (0, "stopped", 5, 4)
    assert run["reason"] == 'it met "entropy < 0.4 for 3" at step 5, where entropy was 0.2'

    again = train(*command)
    assert (again.status, len(starts(run["dir"])), f"rlrun resume {run['id']}" in again.out) == (0, 1, True)
    release()
    assert rlrun("resume", run["id"]).status == 0
    assert [(one["state"], one["step"], one["samples"]) for one in by_seed(rlrun)] == [("done", 6, 6 * 128 + 128)]


def test_a_trainer_that_hangs_in_its_save_is_stopped_all_the_same(train):
    command = (*SCORED, "run.stop_if=entropy < 0.6", *variables(HANG_AFTER=2), "launcher.startup_time=3s")
    assert (train(*command).status, read_state(job(*command).directory).stopped_by) == (0, "rule")


def test_the_embedded_trainer_saves_the_very_step_that_meets_a_rule(train):
    command = (*TINY, "run.steps=8", "run.save_every=null")
    assert train(*command, "run.stop_if=reward >= 0 for 2 after 1").status == 0
    folder = job(*command).directory
    assert (read_state(folder).stopped_by, read_rows(folder)[-1]["step"], RunFolder(folder).saved_step()) == (
        "rule",
        3,
        3,
    )
    assert train(*command).status == 0
    assert (read_state(folder).state, [row["step"] for row in untimed_rows(folder)]) == ("done", list(range(9)))


def test_a_budget_holds_over_all_runs_and_commands(train, rlrun, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    sweep = (*COUNTER, "hardware=1x1h100", "run.seed=0,1,2", *variables(HOLD_AT=4))
    budget = 20 / 3600
    assert train(*sweep, f"sweep.gpu_hours={budget}").status == 0
    runs = by_seed(rlrun)
    assert [(run["state"], run["stopped_by"]) for run in runs] == [("stopped", "budget")] * 3
    # Two runs spend it while their step 4 never ends, and the third does not start.
    assert ([len(starts(run["dir"])) for run in runs], sum(run["gpu_hours"] for run in runs) >= budget) == (
        [1, 1, 0],
        True,
    )

    assert "stays-stopped" in train(*sweep, f"sweep.gpu_hours={budget}").out
    wider = train(*sweep, "run.seed=0,1,2,3", f"sweep.gpu_hours={budget}")
    assert (wider.status, "budget-spent" in wider.err, [len(starts(run["dir"])) for run in runs]) == (
        2,
        True,
        [1, 1, 0],
    )
    release()
    assert train(*sweep, "sweep.gpu_hours=1").status == 0
    later = by_seed(rlrun)
    assert [run["state"] for run in later] == ["done"] * 3
    assert all(after["gpu_hours"] > before["gpu_hours"] for before, after in zip(runs, later, strict=True))


@pytest.mark.parametrize(("whole", "status"), [(False, 0), (True, 130)])
def test_a_sweep_is_interrupted_only_if_it_is_cancelled_as_a_whole(whole, status, background, train, rlrun):
    assert train("-m", *COUNTER, "run.seed=0,1").status == 0
    sweep = background("-m", *COUNTER, "run.seed=0,1,2", *variables(HOLD_AT=2))
    last = job(*COUNTER, "run.seed=2").directory
    wait_until(lambda: starts(last))
    assert rlrun("cancel", "outputs" if whole else last).status == 0
    shown = sweep.communicate()[0]
    assert (sweep.returncode, "Interrupted" in shown, "2 done, 1 cancelled" in shown) == (status, whole, True)


def test_a_detached_sweep_outlives_its_command_and_can_be_cancelled(background, rlrun):
    command = background("-m", *COUNTER, "run.seed=0,1,2", "launcher.max_parallel=1", *variables(HOLD_AT=2), "--detach")
    shown = command.communicate()[0]
    assert (command.returncode, "You can log out" in shown, "Interrupted" in shown) == (0, True, False)
    (carrier,) = own_processes("rlrun.cli.background")
    assert os.getsid(carrier.pid) == carrier.pid
    wait_until(lambda: by_seed(rlrun)[0]["step"] == 1)
    assert rlrun("cancel", "tiny-copy-seed=1").status == 0
    release()
    wait_until(lambda: not own_processes())
    assert [run["state"] for run in by_seed(rlrun)] == ["done", "cancelled", "done"]
    assert "tiny-copy-seed=2  done" in next(Path("outputs/.sweeps").glob("*.log")).read_text()


def test_no_run_is_stopped_without_being_asked(train):
    assert train(*SCORED).status == 0
    folder = job(*SCORED).directory
    assert (json.loads((folder / "state.json").read_text())["state"], (folder / "limits.json").exists()) == (
        "done",
        False,
    )
