"""verl's checkpoints: which are whole, and how they become a model. tests/training has those of a real training."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rlrun import backends
from rlrun.backends.weights import Export
from rlrun.runtime.state import State, write_state
from rlrun.store.freeze import freeze, has_reached_its_end
from tests.backends.verl.runs import ACTOR, QWEN
from tests.helpers import ROOT, job, require_rig, write

RIG = ROOT / ".rigs" / "verl-train"
VERL = backends.get("verl")


def convert(overrides, target, **options):
    run = job(*QWEN, *overrides).run
    converter = VERL.converter(run, Export(Path.cwd(), Path("step").absolute(), Path(target).absolute(), **options))
    command = [*converter.runner, converter.entrypoint, *converter.args]
    subprocess.run(command, env=os.environ | converter.variables | {"PYTHONDONTWRITEBYTECODE": ""}, check=True)


def test_a_checkpoint_that_verl_has_pruned_or_not_finished_is_not_whole():
    planned = job(*QWEN)
    for step, files in {2: ["data.pt"], 4: ["data.pt", "actor/model_world_size_8_rank_0.pt"]}.items():
        for name in files:
            write(f"run/checkpoints/global_step_{step}/{name}", "")
    write("run/checkpoints/global_step_6/actor/model_world_size_8_rank_0.pt", "")
    write("run/checkpoints/latest_checkpointed_iteration.txt", "4")
    whole = VERL.checkpoint_layout(planned.run).whole(Path("run"), planned.command.marker)
    assert [checkpoint.step for checkpoint in whole] == [4]


def test_the_megatron_engine_has_saved_the_model_already():
    write("step/actor/model/huggingface/model.safetensors", "weights")
    convert(["backend.engine=megatron", f"backend.python={sys.executable}"], "model")
    assert Path("model/model.safetensors").read_text() == "weights"


@pytest.mark.parametrize("override", ["model.lora.rank=8", f"native.verl.{ACTOR}.megatron.use_dist_checkpointing=true"])
def test_what_cannot_be_exported_says_so(override):
    run = job(*QWEN, "backend.engine=megatron", override).run
    assert VERL.converter(run, Export(Path("run"), Path("step"), Path("model"))).code == "cannot-export"


@pytest.mark.slow
def test_adapters_are_merged_or_left_apart_by_way_of_verls_merger():
    require_rig((RIG / ".installed").exists(), "verl's trainer is not installed: run `make rigs`")
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.training.task import write_model

    def load(folder):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    base = Path("step/actor/huggingface").absolute()
    write_model(base)
    config = peft.LoraConfig(r=4, lora_alpha=7.5, target_modules="all-linear", init_lora_weights=False)
    trained = peft.get_peft_model(load(base), config)
    torch.save(trained.state_dict(), "step/actor/model_world_size_1_rank_0.pt")
    write("step/actor/fsdp_config.json", json.dumps({"FSDP_version": 1, "world_size": 1}))
    overrides = ["model.lora.rank=4", "model.lora.alpha=7.5", f"model.path={base}", f"backend.python={RIG}/bin/python"]
    overrides += ["model=hf", "env=gsm8k", "hardware=1x1h100"]
    convert(overrides, "merged")
    convert(overrides, "adapters", merge_lora=False)

    tokens = torch.tensor([AutoTokenizer.from_pretrained("merged").encode("user 4 7")])
    expected, untrained = trained(tokens).logits, load(base)(tokens).logits
    apart = peft.PeftModel.from_pretrained(load(base), "adapters")
    for model in (load("merged"), apart):
        # The merger rounds to bfloat16.
        assert (model(tokens).logits - expected).abs().max() < 0.05 * (untrained - expected).abs().max()
    assert not list(Path("adapters").glob("model*")) + list(Path("merged").glob("*adapter*"))


def test_a_run_that_a_limit_in_epochs_ended_is_not_trained_again():
    overrides = ("model=qwen3_8b", "backend=verl", "env=native", "native.verl.trainer.total_epochs=2")
    planned = job(*overrides, "run.steps=50")
    freeze(planned, fresh=False)
    write(planned.directory / planned.command.marker.file, "20")
    assert not has_reached_its_end(planned)
    write_state(planned.directory, State("done", 1))
    assert (has_reached_its_end(planned), has_reached_its_end(job(*overrides, "run.steps=60"))) == (True, False)
