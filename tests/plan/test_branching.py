import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from rlrun import backends
from rlrun.findings import RlrunError
from rlrun.runtime import inheritance
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from tests.helpers import ROOT, TINY, findings, fixed, job, megatron_flags, plan, the_error, write
from tests.store.saving import program, save, stored

COUNTER = ("backend.entrypoint=counter", f"backend.variables.PYTHONPATH={ROOT}/tests/rigs")


def test_the_id_covers_the_parent_and_the_step_but_no_path():
    parent, other = stored(), stored("run.seed=1", "run.name=other")
    copy = shutil.copytree(parent, "elsewhere/renamed", symlinks=True)
    references = ["tiny-copy", "tiny-copy@4", parent.name[:5], parent, f"{parent}/run.json@4", copy]
    (branch,) = {job(*TINY, f"run.init_from={reference}").id for reference in references}
    others = {job(*TINY, f"run.init_from={reference}").id for reference in ("tiny-copy@2", other)}
    assert len({branch, parent.name, *others}) == 4

    (on_another_site,) = plan(*TINY, f"run.init_from={parent.name}@4", "run.root=empty").runs
    assert on_another_site.job.id == branch
    assert [(one.level, one.code) for one in on_another_site.findings] == [("needs", "missing-parent")]
    set_aside = parent.rename(f"{parent}.old1")
    assert job(*TINY, f"run.init_from={set_aside.name}@4").id != branch


@pytest.mark.parametrize("name", ["123456789012", "1234567890e1", "000000000001"])
def test_an_id_that_looks_like_a_number_stays_text(name):
    parent = stored()
    parent.rename(parent.with_name(name))
    assert job(*TINY, f"run.init_from={name}").parent.id == parent.name


def test_the_plan_names_the_parent_and_the_kl_reference(train):
    parent = stored()
    fixed("newest-checkpoint", *TINY, "run.init_from=tiny-copy")
    assert not findings(*TINY, "run.init_from=tiny-copy@2")
    shown = train(*TINY, "run.init_from=tiny-copy@2", "algorithm.kl_beta=0.1", "--dry-run").out
    assert f"the weights of {parent.name}@2 (tiny-copy); they are the KL reference" in shown
    assert f"The KL reference is {parent.name} at step 2" in shown


def test_a_branch_does_not_take_its_parents_name():
    parent = stored()
    for overrides in (["run.init_from=tiny-copy"], ["run.steps=0"]):
        freeze(job(*TINY, *overrides), fresh=False)
    assert job(*TINY, "run.init_from=tiny-copy").parent.id == parent.name


def test_what_cannot_be_branched_from():
    stored()
    stored("run.name=new", "run.seed=1", saved=())
    assert "only at 2, 4" in fixed("missing-checkpoint", *TINY, "run.init_from=tiny-copy@3").message
    fixed("missing-checkpoint", *TINY, "run.init_from=tiny-copy@0")
    assert "no checkpoint yet" in the_error(*TINY, "run.init_from=new").message
    unknown = the_error(*TINY, "run.init_from=tiny-cpy@2")
    assert (unknown.keys, unknown.message[-23:]) == (("run.init_from",), "Did you mean tiny-copy?")


def test_a_branch_must_describe_its_parents_model():
    stored()
    fixed("parent-is-another-model", "env=copy", "run.init_from=tiny-copy")
    fixed("parent-is-another-model", *TINY, "model.architecture.layers=3", "run.init_from=tiny-copy")
    assert findings("model=tiny", "env=pick", "run.init_from=tiny-copy", code="parent-has-other-words")
    stored("run.name=hub", base=["model=hf", "model.path=lab/first"])
    fixed("parent-is-another-model", "model=hf", "model.path=lab/second", "run.init_from=hub")


def test_a_branch_onto_another_backend():
    parent = stored(base=["model=qwen3_0_6b", "backend=embedded", "hardware=cpu", "env=countdown"])
    settings = ["model=qwen3_0_6b", "env=countdown", "hardware=1x8h100", f"run.init_from={parent.name}@4"]
    for backend in ("verl", "skyrl", "slime"):
        branch = job(*settings, f"backend={backend}")
        assert any(word.endswith(f"{branch.directory}/parent/model") for word in branch.command.args)
        assert not any("Qwen3-0.6B" in word for word in branch.command.args)
        assert branch.run.model.path == "Qwen/Qwen3-0.6B"
        assert not any("model.path" in one.keys for one in findings(*settings, f"backend={backend}"))


def test_a_format_that_no_converter_gives(monkeypatch):
    parent = stored()
    monkeypatch.setattr(backends.get("embedded"), "starts_from", ("model.megatron_checkpoint",))
    (finding,) = findings(*TINY, "run.init_from=tiny-copy", code="cannot-branch")
    assert f"rlrun export {parent.name}@4" in finding.message


def test_megatron_checkpoints_are_taken_as_they_are():
    settings = ["model=qwen3_4b", "env=countdown", "hardware=1x8h100", "algorithm.minibatches=2", "run.steps=10"]
    parent = job(*settings, "backend=megatron", "run.name=first")
    freeze(parent, fresh=False)
    for iteration in (6, 8):
        for name in ("common.pt", "metadata.json", ".metadata", "__0_0.distcp"):
            write(parent.directory / f"checkpoints/iter_{iteration:07d}/{name}", "")
    write(parent.directory / parent.command.marker.file, "8")
    branch = job(*settings, "backend=megatron", "run.init_from=first@3")
    freeze(branch, fresh=False)
    (start,) = map(Path, megatron_flags(branch.command.args)["pretrained-checkpoint"])
    assert sorted(os.listdir(start)) == ["iter_0000006", "latest_checkpointed_iteration.txt"]
    assert (start / "latest_checkpointed_iteration.txt").read_text() == "6"
    assert (start / "iter_0000006/common.pt").samefile(parent.directory / "checkpoints/iter_0000006/common.pt")


def test_another_trainers_checkpoint_reaches_megatron_by_two_conversions():
    parent = stored()
    branch = job(*TINY, "backend=megatron", "hardware=1x1h100", "run.seed=1", f"run.init_from={parent.name}@2")
    freeze(branch, fresh=False)
    assert list(inheritance.unconverted(branch.directory)) == ["the parent's weights", "model.path"]
    assert f" import {branch.directory}/parent/model " in (branch.directory / "converted/convert.sh").read_text()


def test_a_branch_of_a_replayed_run_and_a_replayed_branch(rlrun):
    parent = stored("algorithm.group_size=4")
    branch = job("run.init_from=tiny-copy", "optim.lr=0.5", from_run=str(parent))
    assert (branch.parent.step, branch.run.algorithm.group_size) == (4, 4)
    freeze(branch, fresh=False)
    save(parent, 6)
    assert job(from_run=str(branch.directory)).id == branch.id
    differences = rlrun("diff", parent, branch.directory, "--json").json["differences"]
    assert {one["key"] for one in differences if one["in_maths"]} == {"run.init_from", "optim.lr"}


def test_a_queued_branch_survives_its_parent():
    parent = stored()
    settings = [*TINY, *COUNTER, "run.steps=1", f"run.init_from={parent.name}@2"]
    branch = job(*settings)
    freeze(branch, fresh=False)
    shutil.rmtree(parent)
    assert not findings(*settings)
    shutil.copytree("outputs", "copy", symlinks=True)
    assert findings(*settings, "run.root=copy", code="missing-parent")  # Its conversion names the old place.
    freeze(job(*settings), fresh=False)
    assert subprocess.run(branch.directory / "run.sh").returncode == 0
    assert json.loads((branch.directory / "parent/model/model.safetensors").read_text()) == {"step": 2}
    assert not (branch.directory / "parent/checkpoints").exists()
    assert json.loads((branch.directory / "run.json").read_text())["parent"]["name"] == "tiny-copy"
    assert not findings(*settings, "run.steps=2", level="needs")
    assert findings(*settings, fresh=True, code="missing-parent")


def test_a_branch_is_told_that_its_parent_was_started_over_but_not_that_it_was_extended():
    parent = stored()
    settings = [*TINY, "run.steps=0", f"run.init_from={parent.name}@4"]
    freeze(job(*settings), fresh=False)
    stored(saved=(6,))
    assert not findings(*settings)
    freeze(job(*TINY), fresh=True)
    weights = stored() / "checkpoints/step_000004/model.safetensors"
    for fresh in (False, True):
        assert [finding.code for finding in findings(*settings)] == ["parent-started-over"]
        branch = job(*settings, fresh=fresh)
        freeze(branch, fresh=fresh)
        assert weights.samefile(branch.directory / "parent/checkpoints/step_000004/model.safetensors") == fresh
    assert not findings(*settings)


def test_a_checkpoint_that_is_pruned_between_plan_and_launch():
    parent = stored()
    branch = job(*TINY, "run.init_from=tiny-copy@2")
    shutil.rmtree(parent / "checkpoints/step_000002")
    with pytest.raises(RlrunError, match="could not be taken"):
        freeze(branch, fresh=False)
    assert not (branch.directory / "run.json").exists()
    assert findings(*TINY, "run.init_from=tiny-copy@2", code="missing-checkpoint")


def test_a_failed_conversion_fails_the_run_and_is_tried_again(rlrun):
    flaky = program("flaky", f'[ ! -e "$4" ] || exit 9; cp -r "$3" "$4"; [ -e {Path.cwd()}/mended ] || exit 3')
    stored(f"backend.python={flaky}")
    branch = job(*TINY, *COUNTER, "run.steps=1", "run.init_from=tiny-copy")
    freeze(branch, fresh=False)
    assert subprocess.run(branch.directory / "run.sh").returncode == 1
    assert RunFolder(branch.directory).state().reason == "the converter of the parent's weights exited with status 3"
    write("mended", "")
    assert rlrun("resume", branch.id).status == 0
    assert "trainer.pt" not in os.listdir(branch.directory / "parent/model")


def test_a_longer_run_under_a_decaying_schedule_says_that_it_starts_anew():
    shorter = stored("optim.schedule=cosine")
    finding = fixed("starts-anew", *TINY, "optim.schedule=cosine", "run.steps=10")
    assert f"run.init_from={shorter.name}@4 run.steps=6" in finding.message
    assert not findings(*TINY, "optim.schedule=cosine", "run.steps=3")
    assert not findings(*TINY, "optim.schedule=cosine", "run.steps=10", "run.seed=1")


def test_a_longer_run_starts_anew_where_the_framework_cannot_resume(monkeypatch):
    monkeypatch.setattr(backends.get("embedded"), "why_not_extend", lambda run: "its loader refuses")
    stored()
    assert "its loader refuses" in fixed("starts-anew", *TINY, "run.steps=10").message


def test_extending_needs_the_last_checkpoint():
    run_dir = stored()
    assert not findings(*TINY, "run.steps=10")
    shutil.rmtree(run_dir / "checkpoints/step_000004")
    assert findings(*TINY, "run.steps=10", code="missing-checkpoint")
    assert not findings(*TINY, "run.steps=10", fresh=True)


def test_an_evaluation_is_a_run_of_its_own(monkeypatch):
    run_dir = stored()
    (evaluation,) = plan(*TINY, "run.steps=0", "launcher=slurm").runs
    assert (evaluation.job.id != run_dir.name, evaluation.resume_state.action) == (True, "start")
    assert not any(finding.level in ("error", "warning") for finding in evaluation.findings)
    assert len(plan(*TINY, "run.steps=0,5", "optim.lr=0.1,0.2", multirun=True).runs) == 3
    assert job(*TINY, "run.steps=0", "rollout.eval_temperature=1").id != evaluation.job.id
    assert the_error(*TINY, "run.steps=0", "run.epochs=1").code == "two-lengths"
    monkeypatch.setattr(backends.get("embedded"), "why_not_evaluate", lambda run: "it has no such mode")
    fixed("cannot-evaluate", *TINY, "run.steps=0")
