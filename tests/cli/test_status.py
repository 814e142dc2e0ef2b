"""What `status`, the report and a launch show of how a run is learning."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rlrun.runtime.files import try_lock
from rlrun.runtime.metrics import read_rows
from rlrun.runtime.state import State, read_state, write_state
from tests.helpers import TINY, TRAIN, wait_until, write
from tests.report.planting import plant, rewrite

ROWS = [
    {"step": 0, "eval_reward": 0.25},
    {"step": 1, "reward": 0.1, "seconds": 900.0},
    {"step": 2, "reward": 0.2, "eval_reward": 0.5, "seconds": 100.0},
    {"step": 3, "reward": 0.3, "kl": "NaN", "seconds": 140.0},
]


@pytest.fixture
def live():
    (folder,) = plant(base=("model=qwen3_4b", "env=countdown", "hardware=2x8h100", "backend=verl"), steps=33)
    rewrite(folder, ROWS)
    write_state(folder, State("running", 1, seconds=1_800))
    os.utime(folder / "state.json", (time.time() + 60,) * 2)  # As another machine's clock may have it.
    with try_lock(folder / "lock"):
        yield folder


def test_status_has_the_scores_the_pace_and_the_cost(rlrun, live):
    (run,) = json.loads(rlrun("status", "--json").out, parse_constant=pytest.fail)["runs"]
    assert run["metrics"] == ROWS[-1] | {"eval_reward": 0.5}
    assert (run["step_seconds"], run["seconds_left"], run["gpu_hours"]) == (120, 30 * 120, 8)
    assert [finding["code"] for finding in run["findings"]] == ["diverged"]
    headings, row, _, remark = rlrun("status").out.splitlines()
    assert " ".join(headings.split()) == "id state step reward held-out a step left GPU-hours name"
    assert row.split()[1:8] == ["running", "3/33", "0.30", "0.50", "2:00", "1:00:00", "8.00"]
    assert "kl is nan from step 3 on" in remark


def test_the_report_has_the_remarks_and_takes_any_metric(rlrun):
    for seed, folder in enumerate(plant("run.seed=0,1")):
        rewrite(
            folder, [{"step": step, "reward/format": seed, "flat_groups": 1, "reward": 0.5} for step in range(1, 9)]
        )
    found = rlrun("report", "--metric", "reward/format", "--json").json
    (remark,) = found["findings"]
    assert (found["settings"][0]["mean"], remark["code"], len(remark["runs"])) == (0.5, "no-gradient", 2)


def test_watch_follows_a_run_to_its_end(live):
    command = [sys.executable, "-m", "rlrun", "status", "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watching:
        assert "3/33" in watching.stdout.readline() + watching.stdout.readline()
        rewrite(live, [*ROWS, {"step": 33, "reward": 0.9, "kl": 0.1}])
        last = watching.stdout.read().splitlines()[-1].split()
    assert (watching.returncode, last[1:4]) == (0, ["done", "33/33", "0.90"])


@pytest.mark.heavy
def test_a_launch_remarks_while_it_runs_and_at_its_end_and_counts_each_attempts_time():
    write("reward.py", "def score(response):\n    return 0.5")
    command = [*TRAIN, *TINY, "env.reward=reward.py", "algorithm.prompts_per_step=2", "run.steps=100000"]
    with open("out", "w") as out, subprocess.Popen(command, stdout=out) as training:
        try:
            wait_until(lambda: "tiny-copy  no-gradient  Steps 1 to" in Path("out").read_text())
        finally:
            training.terminate()
    text = Path("out").read_text()
    assert (text.count("tiny-copy  no-gradient"), text.count("warning  no-gradient")) == (1, 1)
    (folder,) = (path.parent for path in Path().glob("outputs/*/run.json"))
    first = read_state(folder).seconds
    longer = f"run.steps={read_rows(folder)[-1]['step'] + 1}"
    subprocess.run([*command[:-1], longer], stdout=subprocess.DEVNULL)
    assert 0 < first < read_state(folder).seconds
