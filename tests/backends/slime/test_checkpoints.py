"""Keeping, exporting and branching from checkpoints that lie as Megatron leaves them under slime."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from rlrun import backends
from rlrun.backends.weights import Export
from tests.backends.stand_in_runs import frozen
from tests.helpers import findings, job, megatron_flags, prune, the_error, write

SLIME = ("model=qwen3_4b", "env=copy", "backend=slime", "hardware=1x8h100")
CONVERTER = """
    import argparse, shutil

    parser = argparse.ArgumentParser()
    for name in ("--input-dir", "--output-dir", "--origin-hf-dir"):
        parser.add_argument(name, required=True)
    args = parser.parse_args()
    shutil.copytree(args.origin_hf_dir, args.output_dir)
    shutil.copy(args.input_dir + "/__0_0.distcp", args.output_dir + "/model.safetensors")
"""


def save(planned, rollout):
    folder = planned.directory / "checkpoints"
    for name in ("__0_0.distcp", "common.pt", ".metadata"):
        write(folder / f"iter_{rollout:07d}" / name, f"rollout {rollout}")
    write(folder / "latest_checkpointed_iteration.txt", str(rollout))


@pytest.fixture
def site():
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        weights = write(f"weights/{name}", "{}").parent
    checkout = write("slime/tools/convert_torch_dist_to_hf.py", CONVERTER).parents[1]
    return (*SLIME, f"model.path={weights}", f"backend.python={sys.executable}", f"backend.checkout={checkout}")


@pytest.fixture
def trained(site):
    planned = frozen(*site, "run.steps=30", "run.save_every=10")
    for rollout in (9, 19, 29):
        save(planned, rollout)
    return planned


def test_the_newest_two_whole_checkpoints_are_kept_and_one_being_written_is_left_alone(trained):
    write(trained.directory / "checkpoints/iter_0000039/__0_0.distcp", "")
    layout, marker = backends.get("slime").checkpoint_layout(trained.run), trained.command.marker
    assert layout.pruned_by_rlrun
    prune(replace(layout, data_position=None), trained.directory, marker, trained.run.run.keep_checkpoints)
    assert [one.step for one in layout.whole(trained.directory, marker)] == [20, 30]
    assert [one.step for one in layout.found(trained.directory, marker)] == [20, 30, 40]


def test_export_gives_slimes_converter_the_checkpoint_of_the_step(trained, rlrun):
    assert rlrun("export", f"{trained.id}@20", "model").status == 0
    assert Path("model/model.safetensors").read_text() == "rollout 19"
    assert json.loads(Path("model/config.json").read_text()) == {}


def converter_of(*overrides):
    return backends.get("slime").converter(job(*overrides).run, Export(Path("/run"), Path("/iter"), Path("/model")))


def test_what_slime_does_not_train_is_taken_from_the_base_model():
    assert "--add-missing-from-origin-hf" in converter_of("experiment=coding_agent", "model.path=/weights").args
    assert "--add-missing-from-origin-hf" not in converter_of(*SLIME, "model.path=/weights").args


@pytest.mark.parametrize(
    ("override", "words"),
    [("model.megatron_checkpoint=/converted", "--origin-hf-dir FOLDER"), ("native.slime.ckpt-format=torch", "save-hf")],
)
def test_what_the_converter_cannot_read_is_refused_with_another_way(override, words):
    refusal = converter_of(*SLIME, override)
    assert (refusal.code, words in refusal.message) == ("cannot-export", True)


def test_a_branch_starts_from_the_parents_checkpoint_as_it_is_and_saves_its_own(site, trained):
    branch = frozen(*site, f"run.init_from={trained.id}@20", "optim.lr=3e-6")
    flags = megatron_flags(branch.command.args)
    start = Path(*flags["ref-load"])
    assert start.is_relative_to(branch.directory)
    assert (start / "latest_checkpointed_iteration.txt").read_text().strip() == "19"
    assert (start / "iter_0000019/.metadata").read_text() == "rollout 19"
    # slime loads weights alone, and counts from 0, while --load has no marker.
    assert not Path(*flags["load"], "latest_checkpointed_iteration.txt").exists()
    assert (flags["lr"], flags["hf-checkpoint"]) == (["3e-06"], [trained.run.model.path])


def test_a_longer_run_goes_on_in_the_same_folder_with_its_own_schedule(site, trained):
    longer = job(*site, "run.steps=50", "run.save_every=10")
    flags = megatron_flags(longer.command.args)
    assert (longer.directory, flags["num-rollout"]) == (trained.directory, ["50"])
    assert "override-opt-param-scheduler" in flags


def test_the_asynchronous_coding_agent_is_evaluated_by_the_usual_rollout():
    given = ("experiment=coding_agent", "run.steps=0")
    flags = megatron_flags(job(*given).command.args)
    assert (flags["num-rollout"], flags["eval-interval"], "rollout-function-path" in flags) == (["0"], ["1"], False)
    assert "env.eval_data" in {found.keys[0] for found in findings(*given, level="needs")}


def test_the_loop_that_is_a_step_ahead_cannot_only_evaluate():
    given = (*SLIME, "run.steps=0", "backend.entrypoint=train_async.py", "rollout.separate_gpus=4")
    assert the_error(*given).code == "cannot-evaluate"
