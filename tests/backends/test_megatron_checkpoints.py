"""What becomes of Megatron's checkpoints: which stay, and how one is exported."""

import json
import sys
from pathlib import Path

import pytest

from rlrun import backends
from rlrun.backends.weights import Export
from tests.backends.stand_in_runs import frozen
from tests.helpers import HEADLINE, job, megatron_flags, write

MEGATRON = backends.get("megatron")
QWEN = ("model=qwen3_4b", "backend=megatron", "algorithm.minibatches=2")
BRIDGE = """
    import contextlib, json, pathlib, sys, types

    for name in ("training", "training.model_load_save"):
        sys.modules[f"{__name__}.{name}"] = sys.modules[__name__]
    temporary_distributed_context = lambda backend: contextlib.nullcontext()

    def build_and_load_model(checkpoint, provider, use_cpu_init, skip_temp_dist_context):
        return [{"base": provider.base, "weights": pathlib.Path(checkpoint, "__0_0.distcp").read_text()}]

    class AutoBridge(types.SimpleNamespace):
        from_hf_pretrained = classmethod(lambda cls, base: cls(base=base))

        def to_megatron_provider(self, load_weights):
            return types.SimpleNamespace(base=self.base)

        def save_hf_pretrained(self, model, path, show_progress):
            pathlib.Path(path).mkdir()
            for name in ("config.json", "model.safetensors", "tokenizer.json"):
                pathlib.Path(path, name).write_text(json.dumps(model))
"""
"""The calls of Megatron Bridge 0.6.2, which cannot be installed without CUDA."""


def save(planned, *iterations):
    for iteration in iterations:
        for name in ("__0_0.distcp", ".metadata", "metadata.json"):
            write(planned.directory / f"checkpoints/iter_{iteration:07d}/{name}", str(iteration))
    write(planned.directory / planned.command.marker.file, str(iterations[-1]))


@pytest.mark.parametrize(("keep", "by_megatron"), [(1, True), (3, False)])
def test_only_one_of_the_two_removes_checkpoints(keep, by_megatron):
    planned = job(*QWEN, f"run.keep_checkpoints={keep}")
    assert ("save-retain-interval" in megatron_flags(planned.command.args)) == by_megatron
    assert MEGATRON.checkpoint_layout(planned.run).pruned_by_rlrun != by_megatron


def test_checkpoints_are_counted_in_rollouts_and_a_torn_one_is_not_among_them():
    planned = frozen(*QWEN)
    save(planned, 2, 4, 6, 8, 10)
    (planned.directory / "checkpoints/iter_0000008/metadata.json").unlink()
    write(planned.directory / "checkpoints/iter_0000012/__0_0.distcp", "")
    layout, where = MEGATRON.checkpoint_layout(planned.run), (planned.directory, planned.command.marker)
    layout.prune(*where, keep=2, keep_every=2)
    assert [checkpoint.step for checkpoint in layout.whole(*where)] == [2, 3, 5]


def test_a_longer_run_is_the_same_run_and_may_load_its_schedule():
    short, longer = job(*QWEN, "run.steps=20"), job(*QWEN, "run.steps=40")
    flags = megatron_flags(longer.command.args)
    assert (longer.directory, flags["train-iters"]) == (short.directory, ["80"])
    assert "override-opt-param-scheduler" in flags


def test_export_gives_bridge_the_base_model_and_the_steps_checkpoint(rlrun):
    checkout = write("Megatron-LM/train_rl.py", "").parent
    planned = frozen(*QWEN, f"backend.python={sys.executable}", f"backend.checkout={checkout}")
    save(planned, 40, 80)
    without = rlrun("export", f"{planned.id}@20", "model")
    assert (without.status, "pip install megatron-bridge" in without.err, Path("model").exists()) == (1, True, False)

    write(checkout / "megatron/bridge/__init__.py", BRIDGE)
    assert rlrun("export", f"{planned.id}@20", "model").status == 0
    assert json.loads(Path("model/model.safetensors").read_text()) == [{"base": "Qwen/Qwen3-4B", "weights": "40"}]


@pytest.mark.parametrize(
    ("overrides", "why"),
    [(HEADLINE, "without one in model.path"), ((*QWEN, "native.megatron.ckpt-format=torch"), "saved as torch")],
)
def test_what_bridge_cannot_convert_says_why(overrides, why):
    refusal = MEGATRON.converter(job(*overrides).run, Export(Path("run"), Path("iter_0000016"), Path("model")))
    assert (refusal.code, why in refusal.message) == ("cannot-export", True)
