"""What becomes of Megatron's checkpoints: which stay, how one is exported, and how the first is made."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rlrun import backends
from rlrun.backends.weights import Export
from rlrun.runtime import inheritance
from tests.backends.stand_in_runs import frozen
from tests.helpers import HEADLINE, findings, job, megatron_flags, prune, wait_until, write

MEGATRON = backends.get("megatron")
QWEN = ("model=qwen3_4b", "backend=megatron", "algorithm.minibatches=2")
BRIDGE = """
    import json, os, pathlib, sys, time, types

    for name in ("training", "training.model_load_save"):
        sys.modules[f"{__name__}.{name}"] = sys.modules[__name__]

    def build_and_load_model(checkpoint, provider, use_cpu_init, skip_temp_dist_context):
        return [{"base": provider.base, "weights": pathlib.Path(checkpoint, "__0_0.distcp").read_text()}]

    class AutoBridge(types.SimpleNamespace):
        from_hf_pretrained = classmethod(lambda cls, base: cls(base=base))

        def import_ckpt(model, target):
            os.mkdir(target)
            with open(os.environ["IMPORTS"], "a") as imports:
                print(model, file=imports)
            while os.path.exists(os.environ["IMPORTS"] + ".held"):
                time.sleep(0.05)
            pathlib.Path(target, "latest_checkpointed_iteration.txt").write_text(model)

        def to_megatron_provider(self, load_weights):
            return types.SimpleNamespace(base=self.base, initialize_model_parallel=lambda seed: None)

        def save_hf_pretrained(self, model, path, show_progress):
            pathlib.Path(path).mkdir()
            for name in ("config.json", "model.safetensors", "tokenizer.json"):
                pathlib.Path(path, name).write_text(json.dumps(model))
"""
"""The calls of Megatron Bridge 0.6.2, for where there is no checkout to run it with."""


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
    prune(layout, *where, keep=2, keep_every=2)
    assert [checkpoint.step for checkpoint in layout.whole(*where)] == [2, 3, 5]


def test_a_longer_run_is_the_same_run_and_may_load_its_schedule():
    short, longer = job(*QWEN, "run.steps=20"), job(*QWEN, "run.steps=40")
    flags = megatron_flags(longer.command.args)
    assert (longer.directory, flags["train-iters"]) == (short.directory, ["80"])
    assert "override-opt-param-scheduler" in flags


@pytest.mark.heavy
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


@pytest.fixture
def from_weights(monkeypatch):
    """Settings whose model has to be converted. Each conversion is noted in the file `imports`."""
    write("Megatron-LM/train_rl.py", "")
    write("Megatron-LM/megatron/bridge/__init__.py", BRIDGE)
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        write(f"it's weights/{name}", "{}")
    monkeypatch.setenv("IMPORTS", str(write("imports", "")))
    return (*QWEN, f"backend.python={sys.executable}", "backend.checkout=Megatron-LM", 'model.path="it\'s weights"')


def imports():
    return Path("imports").read_text().splitlines()


def prepare(planned):
    """It ends by reading the checkpoint that Megatron is given."""
    (start,) = megatron_flags(planned.command.args)["pretrained-checkpoint"]
    command = [*inheritance.preparation(planned.directory), "cat", f"{start}/latest_checkpointed_iteration.txt"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.heavy
def test_a_sweep_converts_once_even_if_the_first_job_is_killed_at_it(from_weights):
    first, *others = (frozen(*from_weights, f"run.seed={seed}") for seed in (1, 2, 3))
    model, held = first.run.model.path, write("imports.held", "")
    killed = prepare(first)
    wait_until(imports)
    waiting = [prepare(other) for other in others]
    assert all("Waiting for the run" in process.stdout.readline() for process in waiting)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    held.unlink()
    assert all(process.communicate()[0].endswith(model) for process in waiting)
    assert (imports(), inheritance.preparation(first.directory)) == ([model] * 2, [])
    assert len([path for path in Path("outputs/.converted").iterdir() if path.is_dir()]) == 1


@pytest.mark.heavy
def test_other_weights_in_the_same_folder_and_removed_ones_are_converted_again(from_weights):
    before = frozen(*from_weights)
    prepare(before).communicate()
    write("it's weights/model.safetensors", "tuned")
    prepare(frozen(*from_weights)).communicate()
    assert len(imports()) == 2
    shutil.rmtree("outputs/.converted")
    assert prepare(before).communicate()[0].endswith(before.run.model.path)


def test_a_missing_bridge_or_package_for_asynchronous_saves_is_a_need(from_weights):
    assert not findings(*from_weights, code="missing-package")
    saves = ("native.megatron.async-save=true", "native.megatron.use-persistent-ckpt-worker=true")
    assert "pip install nvidia-resiliency-ext" in findings(*from_weights, *saves, code="missing-package")[0].message
    shutil.rmtree("Megatron-LM/megatron")
    (lack,) = findings(*from_weights, code="missing-package", level="needs")
    assert "pip install megatron-bridge" in lack.message
    assert not findings(*from_weights, "backend.container=image.sif", code="missing-package")
    assert not findings(*from_weights, "model.megatron_checkpoint=/converted", code="missing-package")
