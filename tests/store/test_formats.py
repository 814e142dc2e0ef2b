"""Folders from elsewhere. `format_1` is /project, with two runs as rlrun 0.1.0 wrote them: never edit it."""

import json
import random
import shutil
import sys
from pathlib import Path

import pytest

from rlrun.runtime.metrics import read_rows
from rlrun.runtime.state import State, Submission, write_state, write_submission
from tests.helpers import AWKWARD, findings, job, write
from tests.report.planting import plant

ID, INTERRUPTED = "ad406d99a140", "a1b023630d3a"
PROJECT = Path(__file__).with_name("format_1")
FORMAT_1 = PROJECT / "outputs" / ID


def copied(to=f"outputs/{ID}", **changes):
    folder = Path(shutil.copytree(FORMAT_1, to, symlinks=True))
    if changes:
        (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | changes))
    return folder.absolute()


@pytest.mark.parametrize("place", [f"outputs/{ID}", f"outputs/{AWKWARD}"])
def test_a_folder_of_format_1_opens_wherever_it_lies(rlrun, place):
    folder = copied(place)
    for reference in ((), (folder,), (ID[:5],), ("finished",)):
        status = rlrun("status", *reference, "--json").json
        (run,), released = status["runs"], {"id": ID, "name": "finished", "dir": str(folder), "state": "done"}
        assert (run, status["findings"]) == (run | released | {"step": 4, "steps": 4, "gpu_hours": None}, [])
        assert run["metrics"] == read_rows(FORMAT_1)[-1]
    assert "kept none" in rlrun("samples", folder).err
    report = rlrun("report", folder)
    assert (report.status, "eval_reward at step 4" in report.out) == (0, True)
    assert "step 4  reward 0.07812" in rlrun("logs", folder).out
    assert rlrun("clean", "--yes").status == 0
    refused = rlrun("resume", folder)
    assert (refused.status, "moved-run-folder" in refused.err) == (2, True)


@pytest.fixture
def project(tmp_path):
    """As if it had been made here, with this interpreter."""
    shutil.copytree(PROJECT, tmp_path, symlinks=True, dirs_exist_ok=True)
    for file in (file for name in ("run.json", "run.sh") for file in tmp_path.glob(f"outputs/*/{name}")):
        file.write_text(
            file.read_text().replace("/project", str(tmp_path)).replace("/opt/venv/bin/python", sys.executable)
        )


def test_format_1_is_still_the_same_experiment(project):
    assert job(from_run=INTERRUPTED).id == job("experiment=small", "env.reward=reward.py").id == INTERRUPTED
    assert not findings(from_run=INTERRUPTED, code="not-the-original")


@pytest.mark.heavy
def test_it_resumes_under_its_own_supervisor(project, rlrun):
    assert rlrun("resume", INTERRUPTED).status == 0
    # The two runs' rewards agree on every response, so the other one shows how 0.1.0 would have gone on.
    for row, expected in zip(read_rows(Path("outputs", INTERRUPTED)), read_rows(FORMAT_1), strict=True):
        assert row["step"] == expected["step"]
        assert row.get("reward") == expected.get("reward")


@pytest.mark.heavy
def test_it_is_extended_with_the_grader_that_it_began_with(project, train, rlrun):
    command, folder = ("experiment=small", "env.reward=math", "run.steps=6"), Path("outputs", ID)
    (run,) = train(*command, "--json").json["runs"]
    assert (run["id"], run["state"], run["step"]) == (ID, "done", 6)
    assert "earlier-grader" in [finding["code"] for finding in run["findings"]]
    assert read_rows(folder)[:5] == read_rows(FORMAT_1)
    assert (folder / "env/code/same_maths.py").read_text() == (FORMAT_1 / "env/code/same_maths.py").read_text()
    assert (folder / "checkpoints/step_000004").is_dir()

    assert job(*command, fresh=True).id != ID
    plant("env.reward=math", "optim.lr=0.1", base=("experiment=small",))
    report = rlrun("report", "--json").json
    assert report["verdict"]["outcome"] == "different_tasks"
    assert "env.failed_reward" not in report["varied"]


def test_a_run_that_spelt_out_its_engine_is_found_under_the_id_of_then():
    run = ("model=qwen3_8b", "env=countdown", "rollout.engine=vllm", "rollout.thinking=null")
    write_state(write("outputs/f7671595b481/lock", "").parent, State("done", 1))
    assert job(*run).id == "f7671595b481" != job(*run, fresh=True).id


def test_a_copy_of_a_run_on_an_unknown_cluster_and_backend_opens(rlrun, monkeypatch):
    config = json.loads((FORMAT_1 / "run.json").read_text())["config"]
    folder = copied(config=config | {"backend": {"name": "theirs"}})
    write_state(folder, State("running", 1))
    write_submission(folder, Submission("slurm", "ticket", "theirs", "alice", job_id="7"))
    plant("run.seed=1")
    monkeypatch.setenv("PATH", "")
    assert [run["state"] for run in rlrun("status", "--json").json["runs"]] == ["running", "done"]
    report = rlrun("report")
    assert (report.status, "theirs" in report.out) == (0, True)


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"format_version": 2}, "newer-run-folder", "format version 2, and this rlrun reads up to 1"),
        ({"marker": {"file": "latest", "units_per_step": 0}}, "damaged-run-folder", "damaged"),
        ({"steps": "many"}, "damaged-run-folder", "its steps is not valid"),
        ({"config": {}}, "damaged-run-folder", "it has no config.model"),
    ],
)
@pytest.mark.parametrize("command", ["status", "report", "clean"])
def test_a_folder_that_cannot_be_read_is_named_and_hides_no_other(rlrun, command, changes, code, words):
    bad = copied("outputs/bad", **changes)
    copied()
    status, out, err = rlrun(command)
    assert (status, "finished" in out or "eval_reward at step 4" in out) == (0, True)
    for part in (code, words, str(bad / "run.json")):
        assert part in " ".join((out + err).split())


def test_no_damage_gives_a_traceback(rlrun, samples):
    rng, file = random.Random(0), copied("outputs/bad") / "run.json"
    copied()
    whole = file.read_text()
    for _ in range(samples(8, 100)):
        saved = node = json.loads(whole)
        while isinstance(node[key := rng.choice(list(node))], dict) and node[key] and rng.random() < 0.7:
            node = node[key]
        node[key] = rng.choice([None, -1, 1e300, "", "\0", [], {}, {"a": []}, True])
        file.write_text(rng.choice([json.dumps(saved)] * 4 + [whole[: rng.randrange(len(whole))], "[]"]))
        assert ID in [run["id"] for run in rlrun("status", "--json").json["runs"]]
        assert (rlrun("report").status, rlrun("clean").status) == (0, 0)
        assert rlrun("train", "--from", file, "--dry-run").status in (0, 2)
