import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from rlrun.runtime.metrics import read_rows
from rlrun.store.folder import RunFolder
from tests.helpers import TINY, plan, wait_until

pytestmark = pytest.mark.heavy

GRID = ("sweep=grpo_grid", *TINY)
CORNER = (*GRID, "algorithm.clamp_eps_upper=0.2", "algorithm.group_size=8", "run.seed=0", "launcher.max_parallel=1")


def attempts(folders):
    return [len(list(folder.glob("logs/attempt-*.log"))) for folder in folders]


def results(folders):
    """With inodes and times, so that writing the same again would show."""
    files = [file for folder in folders for file in (folder / "metrics.jsonl", *folder.glob("checkpoints/**/*"))]
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def actions(train, *overrides):
    return [run["action"] for run in train(*overrides, "--dry-run", "--json").json["runs"]]


@pytest.mark.parametrize(("overrides", "size"), [(CORNER, 2), pytest.param(GRID, 24, marks=pytest.mark.slow)])
def test_an_interrupted_sweep_trains_each_point_once(background, train, overrides, size):
    jobs = [run.job for run in plan(*overrides).runs]
    folders = [job.directory for job in jobs]
    assert len(folders) == size

    def states():
        return [RunFolder(folder).state().state for folder in folders]

    def saved():
        return [job.command.marker.saved_step(job.directory) for job in jobs]

    process = background(*overrides, stdout=subprocess.DEVNULL)
    wait_until(lambda: states().count("done") >= size // 2 and {20, 40} & set(saved()), seconds=1800)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 130
    is_done, before, reached = [state == "done" for state in states()], attempts(folders), saved()
    finished = [folder for folder, done in zip(folders, is_done, strict=True) if done]
    untouched = results(finished)
    expected = ["skip" if done else "resume" if step else "start" for done, step in zip(is_done, reached, strict=True)]
    assert actions(train, *overrides) == expected
    assert "resume" in expected

    assert train(*overrides).status == 0
    assert results(finished) == untouched
    assert attempts(folders) == [number + (not done) for number, done in zip(before, is_done, strict=True)]
    for folder, step, action in zip(folders, reached, expected, strict=True):
        assert [row["step"] for row in read_rows(folder)] == list(range(101))
        if action == "resume":
            assert f"after step {step}" in RunFolder(folder).log().read_text()

    untouched, before = results(folders), attempts(folders)
    assert f"0 of {size} runs" in train(*overrides, "--dry-run").out
    assert train(*overrides).status == 0
    assert (results(folders), attempts(folders)) == (untouched, before)
    assert sorted(record.parent for record in Path("outputs").absolute().glob("*/run.json")) == sorted(folders)


@pytest.mark.slow
def test_a_wider_grid_trains_only_its_new_and_failed_points(background, train):
    short = [*TINY, "run.steps=2", "launcher.max_parallel=1"]
    narrow, wide = [*short, "sweep.seeds=2"], [*short, "sweep.seeds=3"]
    first, second, _ = folders = [run.job.directory for run in plan(*wide).runs]
    process = background(*narrow)
    wait_until(lambda: RunFolder(first).state().state == "running")
    assert actions(train, *wide) == ["skip", "start", "start"]
    wait_until(lambda: [one for one in process.children(recursive=True) if "rlrun.embedded" in one.cmdline()])[0].kill()
    assert process.wait() == 1

    assert actions(train, *wide) == ["retry", "skip", "start"]
    rows = [line.split(maxsplit=2)[2:] for line in train(*wide, "--dry-run").out.splitlines()[2:5]]
    assert rows == [["failed: starts again"], ["done"], []]
    untouched = results([second])
    assert Counter(run["state"] for run in train(*wide, "--json").json["runs"]) == {"done": 3}
    assert (attempts(folders), results([second])) == ([2, 1, 1], untouched)
