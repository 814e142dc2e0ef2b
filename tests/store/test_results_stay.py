"""A result, once recorded, outlasts lost checkpoints, extensions and pruning."""

import json
import os
import shutil
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from rlrun.runtime.checkpoints import CheckpointLayout, Pruner, Retention, is_truncated
from rlrun.runtime.metrics import append_row, read_rows
from rlrun.runtime.state import SaveMarker
from rlrun.store.checkpoints import whole_checkpoints
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from rlrun.store.submissions import queueing
from tests.helpers import TINY, findings, job, the_error, write
from tests.store.saving import program

TRAINER = """
    import json, os, shutil, sys, time, zipfile
    from pathlib import Path

    record, marker = json.loads(Path("run.json").read_text()), Path("checkpoints/latest")
    saved = int(marker.read_text()) if marker.exists() else 0
    rows = [json.loads(line) for line in open("metrics.jsonl")] if saved else []
    rows = [row for row in rows if row["step"] <= saved]
    print("from", saved)
    for step in range(saved + 1, record["steps"] + 1):
        rows.append({"step": step, "eval_reward": -abs(step - 2), "grad_norm": float(os.environ.get("NORM", 1))})
        Path("metrics.jsonl").write_text("".join(json.dumps(row) + "\\n" for row in rows))
        if os.environ.get("CRASH_AT") == str(step):
            sys.exit(3)
        os.makedirs(folder := f"checkpoints/step_{step:06d}", exist_ok=True)
        Path(folder, "model.safetensors").write_text(f"the weights of step {step}")
        with zipfile.ZipFile(f"{folder}/trainer.pt", "w") as archive:
            archive.writestr("state", "x" * 1000)
        marker.write_text(str(step))
        if os.environ.get("PRUNES"):
            while step == 2 and not os.path.exists("checkpoints/.kept/step_000002"):
                time.sleep(0.01)
            shutil.rmtree(f"checkpoints/step_{step - 1:06d}", ignore_errors=True)
"""


@pytest.fixture
def run():
    """The overrides of a run whose trainer saves at every step, and is best at step 2."""
    python = program("python", f'[ "$1" = -m ] && set -- "{write("trainer.py", TRAINER)}"\nexec python3 "$@"')
    return (*TINY, f"backend.python={python}", "run.save_every=1", "run.keep_checkpoints=1")


def trained(*overrides, status=0, **variables):
    planned = job(*overrides)
    assert freeze(planned, fresh=False) == "ready"
    assert subprocess.run(planned.directory / "run.sh", env=os.environ | variables).returncode == status
    return RunFolder(planned.directory)


def steps_of(folder):
    return [one.step for one in whole_checkpoints(folder, folder.read())]


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("variables", [{}, {"PRUNES": "1"}], ids=["rlrun prunes", "the trainer prunes"])
def test_the_best_checkpoint_and_a_finished_length_stay_until_they_are_cleaned(run, rlrun, variables):
    trained(*run, "run.steps=4", **variables)
    folder = trained(*run, "run.steps=7", **variables)
    assert sorted(os.listdir(folder.path / "checkpoints")) == ["latest", *(f"step_00000{n}" for n in (2, 4, 7))]
    assert job(*TINY, f"run.init_from={folder.path.name}@best").parent.step == 2
    assert rlrun("clean", "--yes", "--keep-results").status == 0
    assert steps_of(folder) == [2, 4, 7]
    assert "with the best (2)" in rlrun("clean", "--yes").out
    assert steps_of(folder) == [7]


def test_the_best_need_not_stay(run):
    assert steps_of(trained(*run, "run.steps=4", "run.keep_best=false")) == [4]


def test_without_its_checkpoints_a_finished_run_is_still_done_and_cannot_be_extended(run, train):
    folder = trained(*run, "run.steps=4")
    before = folder.rows()
    shutil.rmtree(folder.path / "checkpoints")
    (again,) = train(*run, "run.steps=4", "--json").json["runs"]
    assert (again["state"], again["remark"], again["step"], again["metrics"]) == (
        "done",
        "already trained",
        4,
        before[-1],
    )
    assert the_error(*run, "run.steps=5").code == "missing-checkpoint"
    assert folder.rows() == before


def test_an_unfinished_one_starts_over_and_keeps_what_it_had_recorded(run):
    folder = trained(*run, "run.steps=4", status=1, CRASH_AT="3")
    before = (folder.path / "metrics.jsonl").read_text()
    shutil.rmtree(folder.path / "checkpoints")
    trained(*run, "run.steps=4", NORM="2")
    assert (folder.path / "logs/attempt-002.retrained.jsonl").read_text() == before


@pytest.mark.parametrize("damage", [truncate, lambda path: path.write_bytes(b"")], ids=["half", "empty"])
def test_a_run_goes_back_from_a_damaged_checkpoint_and_cleaning_spares_the_good_one(run, rlrun, damage):
    run = (*run, "run.keep_checkpoints=2", "run.keep_best=false", "run.steps=6")
    folder = trained(*run, status=1, CRASH_AT="5")
    damage(folder.path / "checkpoints/step_000004/trainer.pt")
    assert (rlrun("clean", "--yes").status, steps_of(folder)) == (0, [3])
    assert "resumes from step 3" in findings(*run, code="missing-checkpoint")[0].message
    trained(*run)
    assert folder.log().read_text().splitlines()[-1] == "from 3"
    assert len(list(folder.path.glob("checkpoints/.damaged-step_000004*/model.safetensors"))) == 1
    assert [row["step"] for row in folder.rows()] == [1, 2, 3, 4, 5, 6]


def test_real_files_are_whole_until_any_of_their_end_is_missing(tmp_path):
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    tensors = {"a": torch.ones(50), "b": torch.zeros(3, 7)}
    torch.save(tensors, tmp_path / "a.pt")
    safetensors.save_file(tensors, tmp_path / "a.safetensors", {"format": "pt"})
    (tmp_path / "a.json").write_text(json.dumps({"text": "x" * 99}, indent=1))
    assert zipfile.is_zipfile(tmp_path / "a.pt")
    for path in map(tmp_path.joinpath, ("a.pt", "a.safetensors", "a.json")):
        whole = Path(shutil.copy(path, "whole"))
        assert not is_truncated(path, [whole])
        for size in reversed(range(0, whole.stat().st_size, 7)):
            os.truncate(path, size)
            assert is_truncated(path, [whole]), (path, size)


def test_an_extension_that_fails_leaves_the_run_done_and_can_be_resumed(run, rlrun):
    folder = trained(*run, "run.steps=4")
    trained(*run, "run.steps=8", status=1, CRASH_AT="5")
    (status,) = rlrun("status", "--json").json["runs"]
    assert (status["state"], status["step"], status["steps"]) == ("done", 4, 4)
    assert status["reason"].startswith("its extension to 8 steps failed")
    assert rlrun("report", "--json").json["measure"]["step"] == 4
    assert freeze(job(*run, "run.steps=4"), fresh=False) == "finished"
    assert (rlrun("resume", folder.path).status, folder.rows()[-1]["step"]) == (0, 8)


def test_a_run_whose_train_is_gone_is_no_longer_pending(run):
    planned = job(*run)
    with queueing([planned.directory]) as queue:
        freeze(planned, fresh=False, queue=queue)
        assert RunFolder(planned.directory).state().state == "pending"
    assert RunFolder(planned.directory).state().state == "cancelled"


@pytest.mark.parametrize(("steps", "state", "status"), [(4, "done", 0), (5, "failed", 1)])
def test_a_run_without_a_gradient_is_no_success(run, train, monkeypatch, steps, state, status):
    monkeypatch.setenv("NORM", "0")
    result = train(*run, f"run.steps={steps}")
    assert (result.status, "it learnt nothing" in result.out) == (status, True)
    assert RunFolder(job(*run).directory).state().state == state
    assert train(*run, f"run.steps={steps}").status == status


def test_a_last_evaluation_that_a_kill_lost_is_made_again():
    trainer = """if True:
        import os, sys
        if "--only-evaluate" in sys.argv:
            print('{"step": 2, "eval_reward": 0.5}', file=open("metrics.jsonl", "w"))
        else:
            os.mkdir("checkpoints")
            print(2, file=open("checkpoints/latest", "w"), flush=True)
            os.kill(os.getpid(), 9)
    """
    planned = job(*TINY, "run.steps=2", "launcher.retries=1")
    runner = [planned.command.runner[0], "-c"]
    command = replace(planned.command, runner=runner, entrypoint=trainer, closing_evaluation=["--only-evaluate"])
    freeze(replace(planned, command=command), fresh=False)
    assert subprocess.run(planned.directory / "run.sh").returncode == 0
    assert read_rows(planned.directory) == [{"step": 2, "eval_reward": 0.5}]


@pytest.mark.parametrize("emptied", ["checkpoints/latest", "metrics.jsonl"])
@pytest.mark.parametrize("pruned_by_rlrun", [False, True])
def test_results_outlast_a_look_at_a_file_that_the_trainer_is_rewriting(tmp_path, emptied, pruned_by_rlrun):
    marker, layout = SaveMarker("checkpoints/latest"), CheckpointLayout("step_", ["weights"], (), pruned_by_rlrun)
    scores = {1: 0.1, 2: 0.9, 3: 0.2, 4: 0.3, 5: 0.4, 6: 0.5}
    pruner = Pruner(tmp_path, marker, Retention(layout, 1, None, keep_best=True, finished=[4]))
    for step, score in scores.items():
        write(f"checkpoints/step_{step}/weights", "w")
        append_row(tmp_path, {"step": step, "eval_reward": score})
        write(marker.file, str(step))
        whole = Path(emptied).read_text()
        for text in ("", whole) if step > 2 else (whole,):
            Path(emptied).write_text(text)
            pruner.poll()
        if not pruned_by_rlrun:
            shutil.rmtree(f"checkpoints/step_{step - 1}", ignore_errors=True)
    assert sorted(os.listdir("checkpoints/.kept")) == ["step_2", "step_4"]
    pruner.finish()
    assert sorted(os.listdir("checkpoints")) == ["latest", "step_2", "step_4", "step_6"]
