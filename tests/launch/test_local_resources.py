"""The local launcher's sharing of GPUs and cores, its environments, and the commands on its runs."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rlrun.runtime.state import read_state
from tests.helpers import job, require_rig, typed, wait_until, write
from tests.launch.cluster import COUNTER, SECRET, holders_of, in_apptainer, own_processes, release, starts, variables

pytestmark = pytest.mark.heavy


def started():
    return [start for folder in Path().glob("outputs/*/") for start in starts(folder)]


def test_runs_side_by_side_get_their_own_gpus_also_from_another_train(background, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-abc,5")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    held = (*COUNTER, "hardware.gpus_per_node=1", *variables(HOLD_AT=1))
    first = background("-m", *held, "run.seed=1,2")
    wait_until(lambda: len(started()) == 2)
    second = background("-m", *held, "run.seed=3,4")
    wait_until(lambda: len(started()) == 3)
    third = background(*held, "run.seed=5")
    assert any("another `train` has the GPUs" in line for line in third.stdout)
    assert sorted(start["CUDA_VISIBLE_DEVICES"] for start in started()) == ["3", "5", "GPU-abc"]
    release()
    assert ([process.wait() for process in (first, second, third)], len(started())) == ([0, 0, 0], 5)


def test_runs_side_by_side_get_their_own_cores(train):
    require_rig(len(os.sched_getaffinity(0)) > 1, "it takes two cores")
    assert train("-m", *COUNTER, "run.seed=1,2", "launcher.max_parallel=2").status == 0
    first, second = (set(start["cores"]) for start in started())
    assert len(first) == len(second) == len(os.sched_getaffinity(0)) // 2
    assert first.isdisjoint(second)


def test_cancel_logs_and_resume(background, rlrun):
    sweep = background("-m", *COUNTER, "run.seed=1,2", "launcher.max_parallel=1", *variables(HOLD_AT=4))
    first = job(*COUNTER, "run.seed=1")
    wait_until(lambda: first.directory.exists() and "step 3" in rlrun("logs", first.directory).out)
    assert rlrun("logs", "-n", "1", "tiny-copy-seed=1").out == "step 3\n"
    assert rlrun("logs", "sweep").out.startswith(f"{first.id}  from step 0\n")
    result = rlrun("cancel", "sweep", "--json")
    assert [entry["state"] for entry in result.json["runs"]] == ["cancelled"] * 2
    assert (sweep.wait(), len(started()), own_processes()) == (130, 1, [])

    release()
    frozen = (first.directory / "run.sh").stat().st_mtime_ns
    result = rlrun("resume", "sweep", "--json")
    assert (result.status, [(run["state"], run["step"]) for run in result.json["runs"]]) == (0, [("done", 6)] * 2)
    assert (first.directory / "run.sh").stat().st_mtime_ns == frozen
    assert rlrun("logs", "-f", first.id[:6]).out.startswith("from step 2\n")
    assert "step 3\n--- attempt 2 ---\nfrom step 2\n" in rlrun("logs", "--all", first.id).out
    assert "already trained" in rlrun("resume", first.id).out


def test_a_moved_folder_is_not_resumed(train, rlrun):
    (run,) = train(*COUNTER, *variables(CRASH_AT=1), "--json").json["runs"]
    shutil.move("outputs", "elsewhere")
    result = rlrun("resume", f"elsewhere/{run['id']}")
    assert (result.status, "moved-run-folder" in result.err) == (2, True)


def test_a_killed_supervisor_leaves_no_process(background):
    process = background(*COUNTER, *variables(HOLD_AT=1))
    wait_until(started)
    (supervisor,) = process.children()
    supervisor.send_signal(signal.SIGKILL)
    assert process.wait() == 1
    wait_until(lambda: not own_processes())


def test_with_retries_a_killed_trainer_is_started_again(background):
    process = background(*COUNTER, "launcher.retries=1", *variables(HOLD_AT=1))
    for attempt in (1, 2):
        wait_until(lambda attempt=attempt: len(started()) == attempt)
        process.children(recursive=True)[-1].kill()
    assert (process.wait(), len(started())) == (1, 2)


def test_a_secret_that_the_trainer_prints_is_masked(train, monkeypatch):
    monkeypatch.setenv("PLANTED", SECRET)
    result = train(*COUNTER, "run.secrets=PLANTED", *variables(CRASH_AT=1))
    assert "from step 0 [secret]" in result.out
    assert (started()[0]["secrets"], holders_of(SECRET)) == ({"PLANTED": len(SECRET)}, [])


def test_a_venv_is_activated(train):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "my env"], check=True)
    assert train(*COUNTER, "backend.python='my env/bin/python'").status == 0
    (start,) = started()
    assert (start["VIRTUAL_ENV"], start["PATH"].split(":")[0]) == tuple(map(os.path.abspath, ("my env", "my env/bin")))


@pytest.mark.parametrize(("own", "seen"), [([], "from conda"), (variables(TEXT="the run's"), "the run's")])
def test_a_conda_env_is_activated(train, own, seen):
    Path("conda/conda-meta").mkdir(parents=True)
    write("conda/etc/conda/activate.d/cuda.sh", 'echo noise; [[ -d $CONDA_PREFIX ]] && export TEXT="from conda"')
    write("conda/bin/python", f'#!/bin/sh\nexec {sys.executable} "$@"').chmod(0o755)
    assert train(*COUNTER, "backend.python=conda/bin/python", *own).status == 0
    assert [(start["TEXT"], start["CONDA_PREFIX"]) for start in started()] == [(seen, os.path.abspath("conda"))]


@pytest.mark.parametrize("launcher", ["local", "slurm"])
def test_the_trainer_runs_in_apptainer(slurm, monkeypatch, launcher):
    settings = (*in_apptainer(monkeypatch), typed("launcher", launcher), *variables(TEXT="$a b"))
    (run,) = slurm.submit(*COUNTER, *settings, "--wait")
    assert read_state(Path(run["dir"])).state == "done"
    assert [(start["APPTAINER_CONTAINER"], start["TEXT"]) for start in started()] == [
        (os.path.abspath("image"), "$a b")
    ]
