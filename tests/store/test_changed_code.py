import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import rlrun as api
from rlrun import backends
from rlrun.backends.support import exact
from rlrun.runtime.code import code_in
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from tests.backends.stand_in_runs import custom_env
from tests.helpers import ROOT, TINY, findings, job, wait_until, write
from tests.store.forks import commit, git


@pytest.fixture
def fork():
    write("fork/loss.py", "eps = 0.2")
    shutil.copy(ROOT / "tests/rigs/counter.py", "fork")
    git("init", "-q")
    commit()
    return Path("fork").absolute()


@pytest.fixture
def counting(fork, monkeypatch):
    """The overrides of a run whose trainer lies in a checkout."""
    monkeypatch.setitem(backends.get("embedded").support[None], "backend.checkout", exact("computed"))
    own = ("backend.entrypoint=counter", f"backend.checkout={fork}", f"backend.variables.PYTHONPATH={fork}")
    return (*TINY, *own, "run.steps=4", "run.save_every=2")


def recorded(run_dir):
    return [json.loads(line) for line in (run_dir / "code.jsonl").read_text().splitlines()]


def test_each_edit_is_another_state_and_undoing_it_is_the_first(fork):
    first = code_in("fork")
    assert (first.commit, first.diff) == (git("rev-parse", "HEAD"), None)
    seen = [first]
    for edit in (
        lambda: write("fork/loss.py", "eps = 0.3"),
        lambda: write("fork/loss.py", "eps = 0.4"),
        lambda: write("fork/never added/é\n.py", "x = 1"),
        lambda: write("fork/never added/é\n.py", "x = 2"),
        lambda: os.remove("fork/loss.py"),
    ):
        edit()
        seen.append(code_in("fork"))
    assert len(set(seen)) == 6
    git("add", "-A")
    assert code_in("fork") == seen[-1]
    git("reset", "-q", "--hard")
    assert code_in("fork") == first


def test_what_a_trainer_writes_into_its_checkout_is_no_change(fork):
    before = code_in("fork")
    for name in ("outputs/1/run.json", "outputs/1/env/code/reward.py", "outputs/.hydra/config.yaml", "train.log"):
        write(fork / name, "x")
    os.utime("fork/loss.py", (0, 0))
    assert code_in("fork") == before


def test_a_folder_in_a_larger_repository_answers_only_for_itself(fork):
    write("fork/framework/a.py", "x = 1")
    write("fork/.gitignore", "ignored")
    own = commit()
    write("fork/loss.py", "eps = 0.3")
    commit()
    write("fork/loss.py", "eps = 0.4")
    assert (code_in("fork/framework").commit, code_in("fork/framework").diff) == (own, None)
    write("fork/framework/a.py", "x = 2")
    assert code_in("fork/framework").diff
    write("fork/ignored/a.py", "x = 1")
    assert [code_in("fork/ignored"), code_in("nowhere")] == [None, None]


def test_train_and_resume_stop_until_the_new_code_is_allowed(counting, train, rlrun, monkeypatch):
    first, run_dir = git("rev-parse", "HEAD"), job(*counting).directory
    monkeypatch.setenv("CRASH_AT", "3")
    assert train(*counting).status == 1
    monkeypatch.delenv("CRASH_AT")
    write("fork/loss.py", "eps = 0.3")
    second = commit()
    for refused in (train(*counting), rlrun("resume", run_dir)):
        assert refused.status == 2
        for part in ("code-changed", first[:10], second[:10], "--allow-changed-code", "--fresh"):
            assert part in refused.err
    assert findings(*counting, fresh=True, level="error") == []
    assert train(*counting, "--allow-changed-code", "--dry-run").status == 0
    assert train(*counting).status == 2

    assert rlrun("resume", run_dir, "--allow-changed-code").status == 0
    write("fork/loss.py", "eps = 0.4")
    (finished,) = findings(*counting, level="warning")
    assert finished.code == "trained-with-other-code"
    assert train(*counting, "run.steps=6").status == 2
    (row,) = api.train(*counting, "run.steps=6", allow_changed_code=True)
    assert (row["state"], row["step"]) == ("done", 6)
    states = [(line["attempt"], line["commit"], bool(line["diff"])) for line in recorded(run_dir)]
    assert states == [(1, first, False), (2, second, False), (3, second, True)]

    shared = {"from_run": str(run_dir), "code": "trained-with-other-code"}
    assert findings("backend.checkout=fork", "run.root=there", **shared) == []
    git("reset", "-q", "--hard", first)
    assert len(findings("backend.checkout=fork", "run.root=there", **shared)) == 1


def test_an_edit_between_two_attempts_stops_the_run(counting, train, rlrun):
    overrides = (*counting, "run.exit_every=2", "backend.variables.HOLD_AT=2")
    planned = job(*overrides)
    freeze(planned, fresh=False)
    folder, supervisor = RunFolder(planned.directory), subprocess.Popen(planned.directory / "run.sh")
    wait_until(lambda: (folder.path / "starts.jsonl").exists())
    write("fork/loss.py", "eps = 0.3")
    write("outputs/release", "")
    assert supervisor.wait() == 1
    (run,) = rlrun("status", "--json").json["runs"]
    assert (run["state"], run["step"], len(recorded(folder.path))) == ("failed", 2, 1)
    assert "--allow-changed-code" in run["reason"]
    assert "--fresh" in run["reason"]
    assert subprocess.run(folder.path / "run.sh").returncode == 1
    assert train(*overrides, "--allow-changed-code").status == 0


def test_a_finished_evaluation_says_that_it_was_of_other_code(counting, train):
    assert train(*counting, "run.steps=0").status == 0
    write("fork/loss.py", "eps = 0.3")
    assert findings(*counting, "run.steps=0", code="trained-with-other-code")


def test_a_run_that_saved_nothing_takes_the_mended_code(counting, train, monkeypatch):
    monkeypatch.setenv("CRASH_AT", "1")
    assert train(*counting).status == 1
    monkeypatch.delenv("CRASH_AT")
    write("fork/loss.py", "eps = 0.3")
    assert train(*counting).status == 0


@pytest.mark.parametrize(
    ("file", "line", "key"),
    [
        ("reward.py", "# A comment.", "env.reward"),
        ("train.jsonl", '{"question": "one more", "answer": 7}', "env.train_data"),
    ],
)
def test_the_plan_names_the_run_that_differs_only_in_contents(file, line, key):
    overrides = ("model=tiny", *custom_env(), "algorithm.prompts_per_step=2", "algorithm.minibatches=1")
    first = job(*overrides)
    for planned in (first, job(*overrides, "algorithm.kl_beta=0.5")):
        freeze(planned, fresh=False)
    write("outputs/damaged/run.json", "[")
    assert findings(*overrides, code="contents-changed") == []
    with open(file, "a") as changed:
        print(line, file=changed)
    (finding,) = findings(*overrides, code="contents-changed")
    assert finding.keys == (key,)
    assert f"differs from {first.id}" in finding.message
    assert findings(*overrides, "rollout.temperature=0.7", code="contents-changed") == []
