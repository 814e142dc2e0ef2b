"""Extending, branching, evaluating and exporting, on real weights."""

import os
import shutil
import sys
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from rlrun.embedded import export
from rlrun.embedded.trainer import Trainer
from rlrun.runtime.checkpoints import discard
from rlrun.store.checkpoints import whole_checkpoints
from rlrun.store.folder import RunFolder
from tests.embedded.test_trainer import saved_weights, trained
from tests.helpers import TINY, untimed_rows

pytestmark = pytest.mark.heavy


def assert_identical(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def logits(model):
    return model(torch.arange(2, 10)[None]).logits


def of_evaluation(row):
    return {name: value for name, value in row.items() if name.startswith("eval")}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_20_steps_and_then_40_are_40_at_once(trainer):
    settings = ["algorithm.kl_beta=0.01", "run.eval_every=15", "algorithm.prompts_per_step=4"]
    straight = trainer(*settings, "run.steps=40", "run.root=straight")
    expected = trained(straight)
    expected[20] |= of_evaluation(trained(trainer(*settings, "run.steps=20"))[20])  # It stays.
    extended = trainer(*settings, "run.steps=40")
    assert extended.checkpoints.restore() == 20
    assert trained(extended) == expected
    assert_identical(saved_weights(extended), saved_weights(straight))


def test_an_extension_that_saves_nothing_leaves_the_shorter_runs_result(trainer):
    rows = trained(trainer("algorithm.prompts_per_step=4", "run.steps=1"))
    extended = trainer("algorithm.prompts_per_step=4", "run.steps=2")
    extended.train_step = lambda step: 1 / 0
    with pytest.raises(ZeroDivisionError):
        extended.train()
    assert "eval_reward" in rows[1]
    assert untimed_rows(extended.run_dir) == rows


def test_a_kill_at_any_point_of_a_save_loses_nothing(trainer):
    """Before each change to the file system the folder is copied, and each copy is what a kill would have left."""
    settings = ["run.save_every=1", "run.keep_checkpoints=1", "algorithm.prompts_per_step=4"]
    trainer(*settings, "run.steps=1").train()
    one, copies, is_watching = trainer(*settings, "run.steps=2"), {}, False

    def copy_the_folder(event, _):
        nonlocal is_watching
        if is_watching and event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink"):
            is_watching = False
            listing = frozenset(one.run_dir.rglob("*"))
            if listing not in copies:
                copies[listing] = shutil.copytree(one.run_dir, f"outputs/killed{len(copies)}", symlinks=True)
            is_watching = True

    sys.addaudithook(copy_the_folder)
    one.checkpoints.restore()
    one.train_step(2)
    is_watching = True
    try:
        one.checkpoints.save(2)
        discard(one.run_dir / "checkpoints/step_000001")
    finally:
        is_watching = False
    newest = set()
    for copy in copies.values():
        folder = RunFolder(Path(copy).absolute())
        whole = whole_checkpoints(folder, folder.read())
        assert all(load_file(checkpoint.path / "model.safetensors") for checkpoint in whole)
        newest.add(whole[-1].step)
        resumed = Trainer(folder)
        resumed.evaluate = lambda step: {}
        resumed.train()
        assert_identical(saved_weights(resumed), saved_weights(one))
    assert newest == {1, 2}
    assert len(copies) > 10


def test_a_branch_takes_the_weights_but_not_the_optimiser(trainer):
    parent = trainer("run.steps=4", "run.save_every=2")
    parent.train()
    at_two = load_file(parent.run_dir / "checkpoints/step_000002/model.safetensors")
    branch = trainer(
        "run.init_from=tiny-copy@2", "run.steps=1", "optim.lr=0.02", "algorithm.minibatches=1", "algorithm.kl_beta=0.1"
    )
    assert_identical(branch.policy.model.state_dict(), at_two)
    row = trained(branch)[1]
    assert row["kl"] == pytest.approx(0, abs=1e-9)  # The reference is the parent, which has left the base.
    # A new Adam moves each weight that has a gradient by exactly the learning rate.
    moves = (saved_weights(branch)["lm_head.weight"] - at_two["lm_head.weight"]).abs()
    assert (moves.median().item(), moves.max().item()) == pytest.approx((0.02, 0.02), rel=1e-3)


def test_a_branch_outlives_its_parent_and_is_only_evaluated(trainer, train, rlrun):
    parent = trainer("run.steps=6")
    scores = of_evaluation(trained(parent)[-1])
    assert scores["eval_reward"] != untimed_rows(parent.run_dir)[0]["eval_reward"]
    command = [*TINY, f"run.init_from={parent.run_dir.name}@6", "run.steps=0"]
    (run,) = train(*command, "--json").json["runs"]
    assert (run["state"], run["parent"]["id"], run["parent"]["step"]) == ("done", parent.run_dir.name, 6)
    assert untimed_rows(Path(run["dir"])) == [{"step": 0, **scores}]
    assert not Path(run["dir"], "checkpoints").exists()

    report = rlrun("report").out
    assert report.count(f"{scores['eval_reward']:.3f}") == 4  # As each setting's mean, and as its one seed.
    assert "only-evaluated" in report
    assert "warning" not in report
    shutil.rmtree(parent.run_dir)
    (status,) = rlrun("status", "--json").json["runs"]
    assert (status["state"], status["step"], status["steps"]) == ("done", 0, 0)
    (again,) = train(*command, "--json").json["runs"]
    assert (again["id"], again["action"]) == (run["id"], "skip")
    assert "only evaluated" in rlrun("export", run["id"], "model").err


def test_an_export_is_the_checkpoint_without_the_optimiser(trainer, rlrun):
    one = trainer("run.steps=4", "run.save_every=2")
    one.train()
    assert rlrun("export", "tiny-copy", "models/newest").status == 0
    assert rlrun("export", f"{one.run_dir}@2", "earlier", "--json").json["runs"][0]["step"] == 2
    assert_identical(logits(load("models/newest")), logits(one.policy.model))
    assert_identical(logits(load("earlier")), logits(load(one.run_dir / "checkpoints/step_000002")))
    assert transformers.AutoTokenizer.from_pretrained("earlier").get_vocab() == one.tokenizer.get_vocab()
    assert "trainer.pt" not in os.listdir("earlier")
    assert os.listdir("models") == ["newest"]


def test_lora_is_exported_merged_or_not_from_a_moved_folder(trainer, rlrun):
    one = trainer("run.steps=3", "model.lora.rank=4", "optim.lr=0.01")
    one.train()
    expected = logits(one.policy.model)
    assert not torch.allclose(expected, logits(load(one.run_dir / "base_model")), atol=1e-2)
    one.run_dir.rename("moved")
    assert rlrun("export", "moved", "merged").status == 0
    assert rlrun("export", "moved", "adapters", "--adapters").status == 0
    assert not Path("merged/adapter_config.json").exists()
    torch.testing.assert_close(logits(load("merged")), expected)
    assert transformers.AutoTokenizer.from_pretrained("merged").get_vocab() == one.tokenizer.get_vocab()
    assert_identical(logits(peft.AutoPeftModelForCausalLM.from_pretrained("adapters")), expected)


@pytest.mark.slow
def test_a_lora_branch_of_a_lora_branch(trainer, rlrun):
    lora = ["run.steps=2", "model.lora.rank=4", "optim.lr=0.01"]
    first = trainer(*lora)
    first.train()
    second = trainer(*lora, "run.init_from=tiny-copy")
    torch.testing.assert_close(logits(second.policy.model), logits(first.policy.model))
    second.train()
    shutil.rmtree(first.run_dir)
    third = trainer("run.steps=1", f"run.init_from={second.run_dir.name}")
    torch.testing.assert_close(logits(third.policy.model), logits(second.policy.model))


def test_merging_keeps_what_bf16_would_round_away(small_model):
    small_model("llama").to(torch.bfloat16).save_pretrained("base")
    transformers.PreTrainedTokenizerFast(tokenizer_object=_tokenizer()).save_pretrained("adapters")
    adapted = peft.get_peft_model(load("base").float(), peft.LoraConfig(r=1, lora_alpha=1, target_modules=["q_proj"]))
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.constant_(weight, 2**-8)
    adapted.save_pretrained("adapters")
    export.merge(Path("adapters"), Path("merged"), os.path.abspath("base"))
    name = "model.layers.0.self_attn.q_proj.weight"
    added = load("merged").state_dict()[name] - load("base").state_dict()[name].float()
    torch.testing.assert_close(added, torch.full_like(added, 2**-16), atol=1e-7, rtol=0)


def _tokenizer():
    return tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
