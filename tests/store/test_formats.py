"""Folders from elsewhere. `format_1` is a run as rlrun 0.1.0 wrote it, less its weights and data: never edit it."""

import json
import random
import shutil
from pathlib import Path

import pytest

from rlrun.runtime.state import State, write_state
from rlrun.runtime.submission import Submission, write_submission
from tests.helpers import AWKWARD, TINY, job
from tests.report.planting import plant

ID = "4d322c3928c9"
FORMAT_1 = Path(__file__).with_name("format_1") / ID


def copied(to=f"outputs/{ID}", **changes):
    folder = Path(shutil.copytree(FORMAT_1, to))
    if changes:
        (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | changes))
    return folder.absolute()


@pytest.mark.parametrize("place", [f"outputs/{ID}", f"outputs/{AWKWARD}"])
def test_a_folder_of_format_1_opens_wherever_it_lies(rlrun, place):
    folder = copied(place)
    for reference in ((), (folder,), (ID[:5],), ("tiny-copy",)):
        assert rlrun("status", *reference, "--json").json == {
            "runs": [{"id": ID, "name": "tiny-copy", "dir": str(folder), "state": "done", "step": 4, "steps": 4}],
            "findings": [],
        }
    report = rlrun("report", folder)
    assert (report.status, "0.46" in report.out) == (0, True)
    assert "step 4  reward 0.1094" in rlrun("logs", folder).out
    assert rlrun("clean", "--yes").status == 0
    refused = rlrun("resume", folder)
    assert (refused.status, "moved-run-folder" in refused.err) == (2, True)


def test_format_1_is_still_the_same_experiment():
    assert job(original=str(FORMAT_1)).id == job(*TINY, "algorithm.kl_beta=0.01").id == ID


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
    assert (status, "tiny-copy" in out or "0.46" in out) == (0, True)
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
