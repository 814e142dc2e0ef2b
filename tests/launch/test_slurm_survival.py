"""What a cluster does to a job, on a real SLURM."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from rlrun.runtime.files import try_lock
from rlrun.runtime.metrics import read_rows
from rlrun.runtime.reward_failures import read_failures
from rlrun.runtime.state import read_state
from tests.helpers import HEADLINE, TINY, wait_until, write
from tests.launch.cluster import COUNTER, RLRUN, Cluster, megatron_site, own_processes, release, starts, variables
from tests.store.forks import commit, git
from tests.store.saving import stored

pytestmark = pytest.mark.heavy

ON_SLURM = (*COUNTER, "launcher=slurm")
SIX_SECONDS = ("launcher.time=1", "launcher.save_margin=54s")
WITH_A_CHECKOUT = """
import sys
from rlrun import backends
from rlrun.backends.support import exact
from rlrun.cli.main import main

backends.get("embedded").support[None]["backend.checkout"] = exact("computed")
sys.exit(main(sys.argv[1:]))
"""
"""The counter stands in for the embedded trainer, which has no checkout."""


def steps(run):
    return [row["step"] for row in read_rows(Path(run["dir"]))]


def held_at_4(slurm, *more):
    runs = slurm.submit(*ON_SLURM, *variables(HOLD_AT=4), *more)
    wait_until(lambda: all(steps(run) == [1, 2, 3] for run in runs))
    return runs


def restarts(slurm, run):
    return int(slurm.ask("scontrol", "show", "job", run["job"]).partition("Restarts=")[2].split()[0])


def test_a_trainer_that_leaves_early_is_requeued_and_its_neighbour_left_alone(slurm):
    command = slurm.on("login", *RLRUN, "logs", "-f", "--all", "tiny-copy-seed=2")
    runs = slurm.submit("-m", *ON_SLURM, "run.seed=1,2", "run.exit_every=2", *variables(HOLD_AT=6))
    followed = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: all(len(steps(run)) == 5 for run in runs))
    assert [restarts(slurm, run) for run in runs] == [2, 2]
    release()
    out, err = followed.communicate()
    assert [line for line in out.splitlines() if line.startswith("step")] == [f"step {n}" for n in range(1, 7)]
    assert ("--- attempt 3 ---" in out, err.endswith("done.\n")) == (True, True)


def test_near_its_time_limit_a_run_leaves_at_its_next_checkpoint(slurm):
    (run,) = slurm.submit(*ON_SLURM, *SIX_SECONDS, *variables(SECONDS_A_STEP=2), "--wait")
    assert (run["state"], steps(run)) == ("done", [1, 2, 3, 4, 5, 6])
    logs = "".join(log.read_text() for log in sorted(Path(run["dir"], "logs").iterdir()))
    assert len(starts(run["dir"])) > 1
    assert [line for line in logs.splitlines() if line.startswith("step")] == [f"step {n}" for n in range(1, 7)]


def test_megatrons_ranks_are_asked_to_save_before_the_limit(slurm):
    megatron_site()
    small = ("hardware.gpus_per_node=1", "model.parallel.tensor=2", "run.exit_every=999", "run.steps=999")
    (run,) = slurm.submit(*HEADLINE, *small, "launcher.time=1", *variables(SECONDS_AN_UPDATE=0.2))
    wait_until(lambda: read_state(Path(run["dir"])).reason == "its allocation ended")
    assert 0 < int(Path(run["dir"], "checkpoints/latest_checkpointed_iteration.txt").read_text()) < 999


def test_a_preempted_run_comes_back(slurm):
    (run,) = held_at_4(slurm)
    slurm.preempt()
    wait_until(lambda: len(starts(run["dir"])) == 2)
    release()
    slurm.drain()
    assert (slurm.status()[0]["state"], steps(run)) == ("done", [1, 2, 3, 4, 5, 6])


def test_a_requeue_stops_at_changed_code_until_that_is_allowed(slurm):
    write("fork/loss.py", "eps = 0.2")
    git("init", "-q")
    commit()
    on_fork = (*ON_SLURM, "backend.checkout=fork", "run.exit_every=2", *variables(HOLD_AT=2))
    (run,) = slurm.call(sys.executable, "-c", WITH_A_CHECKOUT, "train", *on_fork, "--json").json["runs"]
    wait_until(lambda: steps(run) == [1])
    write("fork/loss.py", "eps = 0.3")
    release()
    slurm.drain()
    (entry,) = slurm.status()
    assert (entry["state"], entry["step"], restarts(slurm, run), len(starts(run["dir"]))) == ("failed", 2, 1, 1)
    assert "--allow-changed-code" in entry["reason"]
    assert "code-changed" in slurm.rlrun("resume", run["id"]).err
    assert slurm.rlrun("resume", run["id"], "--allow-changed-code", "--wait").status == 0
    assert steps(run) == [1, 2, 3, 4, 5, 6]


def test_a_branch_and_an_evaluation_convert_their_parent_inside_the_job(slurm):
    parent = stored()
    runs = slurm.submit("-m", *ON_SLURM, f"run.init_from={parent.name}@2", "run.steps=0,2")
    shutil.rmtree(parent)
    slurm.drain()
    assert [slurm.status(run["id"])[0]["state"] for run in runs] == ["done", "done"]
    assert [Path(run["dir"], "parent/model/model.safetensors").read_text() for run in runs] == ['{"step": 2}'] * 2


@pytest.mark.parametrize("victim", ["-m counter", "--under-srun --", "--ticket=", "srun --nodes"])
def test_a_run_outlives_the_killing_of_any_of_its_processes(slurm, victim):
    (run,) = held_at_4(slurm)
    max(own_processes(victim), key=lambda process: len(process.parents())).kill()
    if victim == "srun --nodes":  # It is two processes.
        for process in own_processes(victim):
            with contextlib.suppress(psutil.Error):
                process.kill()
    wait_until(lambda: len(starts(run["dir"])) == 2)
    release()
    slurm.drain()
    assert (slurm.status()[0]["state"], steps(run), own_processes()) == ("done", [1, 2, 3, 4, 5, 6], [])


def test_a_sigterm_that_is_not_from_scancel_is_survived(slurm):
    (run,) = held_at_4(slurm)
    (supervisor,) = own_processes("--ticket=")
    supervisor.terminate()
    wait_until(lambda: len(starts(run["dir"])) == 2)


def test_a_run_outlasts_a_silent_controller_and_a_folder_that_blinks(slurm, monkeypatch):
    real = shutil.which("scontrol")
    outage = write("bin/scontrol", f'#!/bin/sh\n[ ! -e {Path("outage").absolute()} ] && exec {real} "$@"')
    outage.chmod(0o755)
    monkeypatch.setenv("PATH", f"{outage.parent}:{os.environ['PATH']}")
    (run,) = held_at_4(slurm, "run.exit_every=4")
    os.rename("outputs", "hidden")
    time.sleep(1.5)
    os.rename("hidden", "outputs")
    Path("outage").touch()
    release()
    wait_until(lambda: read_state(Path(run["dir"])).state != "running")
    time.sleep(4)  # Longer than the tries of one call.
    Path("outage").unlink()
    slurm.drain()
    assert (slurm.status()[0]["state"], len(starts(run["dir"]))) == ("done", 2)


def test_a_dead_nodes_lock_does_not_keep_a_run_for_ever(slurm):
    (run,) = slurm.submit(*ON_SLURM, *variables(CRASH_AT=1), "launcher.sbatch.hold=true")
    folder = Path(run["dir"])
    slurm.ask("scancel", run["job"])
    with try_lock(folder / "lock"):
        os.utime(folder / "state.json", (0, 0))
        assert slurm.submit(*ON_SLURM, "--wait")[0]["state"] == "done"


def test_attempts_without_progress_are_limited(slurm):
    (run,) = slurm.submit(*ON_SLURM, "launcher.retries=1", *variables(HOLD_AT=1))
    for attempt in (1, 2):
        wait_until(lambda attempt=attempt: len(starts(run["dir"])) == attempt)
        slurm.ask("scontrol", "requeue", run["job"])
    slurm.drain()
    (entry,) = slurm.status()
    assert (entry["state"], len(starts(run["dir"]))) == ("failed", 2)
    assert entry["reason"].startswith("it saved nothing after step 0 in 2 tries")


def test_a_crash_reads_failed_with_its_cause_and_resumes(slurm):
    crash = variables(CRASH_AT=4, CRASH_WITH="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
    (run,) = slurm.submit(*ON_SLURM, *crash, "launcher.retries=1")
    slurm.drain()
    # The attempt that saved, the next, and that one's retry.
    assert (len(starts(run["dir"])), own_processes()) == (3, [])
    assert "ExitCode=3:0" in slurm.ask("scontrol", "show", "job", run["job"])
    assert "exited with status 3; likely cause: out of GPU memory" in slurm.rlrun("status", run["id"][:5]).out
    assert slurm.submit(*ON_SLURM, "--wait")[0]["state"] == "done"


def test_cancelling_ends_running_and_queued_runs_and_resume_brings_them_back(slurm):
    runs = slurm.submit("-m", *ON_SLURM, "run.seed=1,2,3", "launcher.max_parallel=2", *variables(HOLD_AT=4))
    wait_until(lambda: all(len(steps(run)) == 3 for run in runs[:2]))
    slurm.ask("scancel", runs[0]["job"])
    wait_until(lambda: slurm.status(runs[0]["id"])[0]["state"] == "cancelled")
    result = slurm.rlrun("cancel", runs[0]["sweep"], "--json")
    assert (result.status, [entry["state"] for entry in result.json["runs"]]) == (0, ["cancelled"] * 3)
    slurm.drain()
    assert ([entry["state"] for entry in slurm.status()], own_processes()) == (["cancelled"] * 3, [])
    release()
    assert slurm.rlrun("resume", runs[0]["sweep"], "--wait").status == 0
    assert [steps(run) for run in runs] == [[1, 2, 3, 4, 5, 6]] * 3


def test_a_queued_job_that_scancel_removes_reads_cancelled(slurm):
    (run,) = slurm.submit(*ON_SLURM, "launcher.sbatch.hold=true")
    assert slurm.status()[0]["reason"] == "SLURM waits for: JobHeldUser"
    slurm.ask("scancel", run["job"])
    assert slurm.status()[0]["state"] == read_state(Path(run["dir"])).state == "cancelled"


def kill_node(slurm, run):
    """Its processes vanish, and then SLURM gives the node up, as it would after SlurmdTimeout."""
    host, victims = starts(run["dir"])[0]["host"], own_processes()
    for process in victims:
        process.suspend()
    # Without the drain, its slurmd would bring it back.
    for state in ("drain", "down"):
        slurm.ask("scontrol", "update", f"nodename={host}", f"state={state}", "reason=dead")
    for process in victims:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return host


@contextlib.contextmanager
def node_death(slurm, run):
    """On the shared cluster, whose next test needs the node."""
    host = kill_node(slurm, run)
    try:
        yield host
    finally:
        slurm.ask("scontrol", "update", f"nodename={host}", "state=resume")
        wait_until(lambda: is_back(slurm, host), every=2)


def is_back(slurm, host):
    slurm.ask("scontrol", "reconfigure")  # It makes the node register, which otherwise takes minutes.
    return slurm.ask("sinfo", "-h", "-n", host, "-p", "gpu", "-o", "%t") == "idle"


def test_a_run_moves_off_a_dead_node(slurm):
    (run,) = held_at_4(slurm)
    with node_death(slurm, run) as host:
        release()
        slurm.drain()
        assert starts(run["dir"])[-1]["host"] != host
    assert (slurm.status()[0]["state"], steps(run)) == ("done", [1, 2, 3, 4, 5, 6])


def test_a_run_whose_node_died_without_a_word_reads_failed(slurm):
    (run,) = held_at_4(slurm)
    slurm.ask("scontrol", "update", f"jobid={run['job']}", "requeue=0")
    with node_death(slurm, run):
        slurm.drain()
    assert read_state(Path(run["dir"])).state == "running"
    (entry,) = slurm.status()
    assert (entry["state"], entry["reason"]) == ("failed", f"SLURM job {run['job']} lost a node")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("accounting", "states", "why"),
    [
        (True, ["failed", "cancelled", "cancelled"], "lost a node"),
        (False, ["failed"] * 3, "is gone, and recorded no result"),
    ],
)
def test_state_is_true_after_squeue_has_forgotten(accounting, states, why):
    with contextlib.closing(Cluster(accounting=accounting)) as slurm:
        (run,) = held_at_4(slurm)
        queued = slurm.submit("-m", *ON_SLURM, "run.seed=1,2", "launcher.sbatch.hold=true")
        slurm.ask("scancel", queued[0]["job"].partition("_")[0])
        slurm.ask("scontrol", "update", f"jobid={run['job']}", "requeue=0")
        kill_node(slurm, run)
        slurm.drain()
        wait_until(lambda: not slurm.queue("%i", "--states=all"), every=1)
        entries = slurm.status()
    assert ([entry["state"] for entry in entries], entries[0]["reason"]) == (states, f"SLURM job {run['job']} {why}")


def test_the_embedded_trainer_saves_when_it_is_preempted(slurm):
    (run,) = slurm.submit(*TINY, "launcher=slurm", "run.steps=100000", "run.save_every=99999")
    wait_until(lambda: len(steps(run)) > 3)
    slurm.preempt()
    wait_until(lambda: read_state(Path(run["dir"])).attempt > 1)
    assert read_state(Path(run["dir"])).from_step >= 3, Path(run["dir"], "logs/attempt-001.log").read_text()[-2000:]
    assert read_failures(Path(run["dir"])).total == 0


@pytest.mark.slow
def test_an_embedded_sweep_ends_whole_after_a_kill_a_preemption_and_a_time_limit(slurm):
    length = 1500
    sweep = ("-m", *TINY, "run.seed=0,1", f"run.steps={length}", "run.save_every=50", "run.eval_every=500")
    runs = slurm.submit(*sweep, "launcher=slurm", "launcher.time=1")
    wait_until(lambda: all(len(steps(run)) > 60 for run in runs))
    for trainer in own_processes("-m rlrun.embedded"):
        if "--node" not in trainer.cmdline():
            trainer.kill()
    wait_until(lambda: all(read_state(Path(run["dir"])).attempt > 1 and len(steps(run)) > 120 for run in runs))
    slurm.preempt()
    wait_until(lambda: read_state(Path(runs[0]["dir"])).reason == "its allocation ended")
    slurm.drain(1200)
    assert [entry["state"] for entry in slurm.status()] == ["done", "done"]
    assert [steps(run) for run in runs] == [list(range(length + 1))] * 2
