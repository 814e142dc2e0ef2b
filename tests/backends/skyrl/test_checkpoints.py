"""Checkpoints that SkyRL's own code saved, as Hugging Face models."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from rlrun import backends
from rlrun.backends.skyrl.env import ADAPTER_FOLDER
from rlrun.backends.weights import Export
from rlrun.store.freeze import freeze
from tests.helpers import RIGS, job, require_rig, typed, write
from tests.rigs.skyrl_client import RIG, ask

pytestmark = pytest.mark.heavy

SKYRL = ("backend=skyrl", "model=qwen3_4b", "env=gsm8k", "hardware=1x8h100")
BACKEND = backends.get("skyrl")


def saved(planned, mesh, apart=False):
    checkpoint = planned.directory / "checkpoints/global_step_2"
    checkpoint.mkdir(parents=True)
    tokenizer = str(Path.cwd() / "tokenizer")
    ask("0.4.0", tokenizer=tokenizer)
    request = {"folder": str(checkpoint / "policy"), "tokenizer": tokenizer, "lora": bool(planned.run.model.lora.rank)}
    logits = ask("0.4.0", save={**request, "mesh": mesh, "apart": apart})["logits"]
    assert logits, "see the oracle's standard error"
    return checkpoint, logits


@pytest.mark.parametrize(
    ("rank", "merge", "mesh", "apart"),
    [
        pytest.param(0, True, (2, 2), False, id="hybrid shards"),
        pytest.param(1, True, (1, 2), False, id="merged LoRA"),
        pytest.param(1, False, (1, 2), False, id="adapters"),
        pytest.param(0, True, (1, 1), False, id="one GPU"),
        pytest.param(0, True, (1, 2), True, id="embedding and head trained apart"),
    ],
)
def test_the_export_computes_what_the_saved_model_did(tmp_path, rank, merge, mesh, apart):
    planned, target = job(*SKYRL, f"model.lora.rank={rank}"), tmp_path / "model"
    checkpoint, logits = saved(planned, mesh, apart)
    for pattern in BACKEND.checkpoint_layout(planned.run).optimizer:
        files = list(checkpoint.rglob(pattern))
        assert len(files) == mesh[0] * mesh[1]
        for file in files:
            file.unlink()
    converter = BACKEND.converter(planned.run, Export(planned.directory, checkpoint, target, merge))
    exported = ask("0.4.0", export={"script": str(converter.entrypoint), "args": converter.args})["logits"]
    assert exported == pytest.approx(logits, abs=1e-6)
    assert (target / "tokenizer.json").exists()
    assert ((target / "config.json").exists(), (target / "adapter_config.json").exists()) == (merge, not merge)
    if merge:
        assert json.loads((target / "config.json").read_text())["tie_word_embeddings"] is not apart


def test_a_checkpoint_that_was_trained_apart_is_not_resumed_as_tied_but_a_lora_one_goes_on():
    require_rig((RIG / ".installed").exists(), "SkyRL is not installed: run `make rigs`")
    path = os.pathsep.join(map(str, [RIGS / "common", RIGS / "skyrl_cpu", ADAPTER_FOLDER]))
    variables = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"}
    command = [RIG / "env/bin/python", RIGS / "skyrl_resume.py"]
    printed = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    outcomes = json.loads(printed.splitlines()[-1])
    assert ("run.init_from" in outcomes["all weights"], outcomes["lora"]) == (True, "resumed")


def test_a_checkpoint_is_whole_once_the_driver_has_written_its_state():
    planned = job(*SKYRL)
    layout = BACKEND.checkpoint_layout(planned.run)
    checkpoint, _ = saved(planned, (1, 1))
    assert not layout.is_complete(checkpoint)
    write(checkpoint / "trainer_state.pt", "")
    assert layout.is_complete(checkpoint)


def test_the_megatron_engine_says_how_to_get_its_weights(tmp_path):
    megatron = (*SKYRL, "backend.engine=megatron")
    planned = job(*megatron)
    finding = BACKEND.converter(planned.run, Export(planned.directory, tmp_path, tmp_path / "model"))
    (fix,) = (word.rstrip(",") for word in finding.message.split() if "=" in word)
    assert (finding.code, job(*megatron, fix).id) == ("cannot-export", planned.id)


@pytest.mark.slow
def test_a_run_is_exported_and_branched_by_its_id(rlrun):
    write("rows.jsonl", "".join(f'{{"prompt": "Say {n}", "answer": "{n}"}}\n' for n in range(99)))
    env = ("env=custom", "env.train_data=rows.jsonl", "env.reward=exact_match", "rollout.max_prompt_tokens=9")
    overrides = (*SKYRL, *env, typed("backend.python", str(RIG / "env/bin/python")))
    planned = job(*overrides)
    freeze(planned, fresh=False)
    checkpoint, _ = saved(planned, (1, 2))
    write(checkpoint / "trainer_state.pt", "")
    write(planned.directory / planned.command.marker.file, "2")
    rlrun("export", planned.id, "model")
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= {file.name for file in Path("model").iterdir()}
    branch = job(*overrides, f"run.init_from={planned.id}", "optim.lr=3e-6")
    assert f"trainer.policy.model.path={branch.directory}/parent/model" in branch.command.args
