"""The edits of docs/architecture.md, made on a copy of the source. What nobody has handled is refused."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rlrun
from rlrun import backends
from rlrun.config.catalog import presets_root
from tests.helpers import job, write
from tests.importer.examples import VERL

QWEN = ("model=qwen3_4b", "env=gsm8k", "hardware=1x8h100")
EVERY_BACKEND = ("-m", *QWEN, f"backend={','.join(backends.names())}")
COPY = Path("copy/src/rlrun")


@pytest.fixture(autouse=True)
def copy_of_the_source():
    shutil.copytree(Path(rlrun.__file__).parent, COPY)
    for folder in ("conf", "launchers", "sweeps"):
        shutil.copytree(presets_root() / folder, Path("copy", folder))


def edit(file, old, new):
    text = (COPY / file).read_text()
    assert text.count(old) == 1
    (COPY / file).write_text(text.replace(old, new))


def call(*arguments):
    variables = os.environ | {"PYTHONPATH": str(COPY.parent.absolute())}
    ended = subprocess.run([sys.executable, "-m", "rlrun", *arguments, "--json"], env=variables, capture_output=True)
    assert b"Traceback" not in ended.stderr, ended.stderr.decode()
    return json.loads(ended.stdout)


def refusing_backends(*overrides):
    runs = call("train", *EVERY_BACKEND, *overrides, "--dry-run")["runs"]
    key = overrides[0].partition("=")[0]
    refused = (run for run in runs if ("unsupported", [key]) in [(one["code"], one["keys"]) for one in run["findings"]])
    return sorted(run["config"]["backend"]["name"] for run in refused)


def test_a_new_value_is_unsupported_until_a_backend_lists_it():
    edit("config/schema/training.py", '"critic", "native"]', '"critic", "native", "opo"]')
    assert refusing_backends("algorithm.baseline=opo") == backends.names()

    edit("backends/verl/translate.py", '"leave_one_out": "rloo"', '"leave_one_out": "rloo", "opo": "opo"')
    assert refusing_backends("algorithm.baseline=opo") == [name for name in backends.names() if name != "verl"]


def test_a_new_value_is_unsupported_where_the_cell_lists_none():
    edit("config/schema/training.py", '"cosine", "linear"]', '"cosine", "linear", "wsd"]')
    assert refusing_backends("optim.schedule=wsd") == backends.names()


def test_a_new_key_or_section_is_unsupported_and_changes_only_the_ids_that_set_it():
    edit(
        "config/schema/training.py",
        "class Optim(Section):",
        "class Critic(Section):\n    lr: float = 0.0\n\n\nclass Optim(Section):",
    )
    edit("config/schema/__init__.py", "training import Algorithm,", "training import Algorithm, Critic,")
    edit(
        "config/schema/__init__.py",
        "    optim: Optim = Optim()",
        "    optim: Optim = Optim()\n    critic: Critic = Critic()",
    )
    assert refusing_backends("critic.lr=0.1") == backends.names()
    runs = call("train", "-m", *QWEN, "critic.lr=0,0.1,0.2", "--dry-run")["runs"]
    assert len({run["id"] for run in runs}) == 3
    assert runs[0]["id"] == job(*QWEN).id


@pytest.mark.heavy
def test_a_release_with_other_key_names_takes_key_files_and_its_names():
    names = {"actor_rollout_ref.rollout.": "generation.", "data.train_batch_size": "data.prompts"}

    def renamed(text):
        for old, new in names.items():
            text = text.replace(old, new)
        return text

    for recorded in list((COPY / "backends/verl/keys").glob("0.9.1-*")):
        text = renamed(recorded.read_text()).replace("actor_rollout_ref.rollout\t", "generation\t")
        recorded.with_name(recorded.name.replace("0.9.1", "0.10.0")).write_text(text)
    lines = '"actor_rollout_ref.rollout.*": ["generation.*"], "data.train_batch_size": ["data.prompts"],'
    edit("backends/verl/versions.py", "_OTHER_NAMES = {", "_OTHER_NAMES = {" + lines)

    base = ("train", *QWEN, "backend=verl", "backend.version=0.10.0", "--dry-run")
    (run,) = call(*base, "native.verl.generation.max_num_seqs=64")["runs"]
    before = job(*QWEN, "backend=verl", "native.verl.actor_rollout_ref.rollout.max_num_seqs=64")
    assert [one for one in run["findings"] if one["level"] == "error"] == []
    assert run["command"][-len(before.command.args) :] == [
        renamed(word).replace(before.id, run["id"]) for word in before.command.args
    ]

    faults = {"generation.max_num_seq=64": "unknown-key", "generation.n=4": "native-key-taken"}
    faults |= {"generation.max_model_len=10": "budget-too-small"}
    faults |= {"generation.prompt_length=8": "native-key-taken", "generation.mode=sync": "bad-value"}
    (run,) = call(*base, *(f"native.verl.{fault}" for fault in faults), "native.verl.generation.do_sample=false")[
        "runs"
    ]
    found = {(one["keys"][0], one["code"]) for one in run["findings"] if one["keys"]}
    assert found >= {(f"native.verl.{fault.partition('=')[0]}", code) for fault, code in faults.items()}
    assert ("native.verl.generation.do_sample", "ignored-key") in found
    errors = {one["code"]: one["message"] for one in run["findings"] if one["level"] == "error"}
    assert set(errors) == set(faults.values())
    assert "not a key of verl 0.10.0. Did you mean native.verl.generation.max_num_seqs?" in errors["unknown-key"]

    write("train.sh", renamed(VERL))
    imported = call("import", "train.sh")
    assert [line for line in imported["differences"] if line["verdict"] in ("changed", "lost")] == []
    (run,) = call("train", "experiment=train", "--dry-run")["runs"]
    config = run["config"]
    assert config["backend"]["version"] == "0.10.0"
    assert (config["algorithm"]["prompts_per_step"], config["algorithm"]["group_size"]) == (128, 4)


def test_a_key_that_becomes_managed_replaces_its_default_setting():
    edit("config/schema/training.py", "class Optim(Section):", "class Optim(Section):\n    shuffle: bool = False")
    edit("backends/verl/translate.py", '"env.shuffle",\n', '"env.shuffle",\n    f"{ACTOR}.shuffle": "optim.shuffle",\n')
    (run,) = call("train", *QWEN, "backend=verl", "optim.shuffle=true", "--dry-run")["runs"]
    assert [word for word in run["command"] if "actor.shuffle=" in word] == ["actor_rollout_ref.actor.shuffle=true"]
