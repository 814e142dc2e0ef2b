"""A run resumes with the weights that it began with, or not at all."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from rlrun.launch.inputs import pin
from rlrun.probe.hub import Cache
from rlrun.runtime.state import State, write_state
from rlrun.store.checkpoints import Source
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from tests.helpers import findings, job, the_error, write, write_site
from tests.store.planting import checkpoint

FILES = ("config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja", "generation_config.json")
ON_THE_HUB = ("model=qwen3_8b", "env=countdown", "model.lora.rank=8", "run.steps=4")
LORA = ("model=smollm2_135m", "env=pick", "run.steps=4")


def model(folder):
    for name in FILES:
        write(Path(folder, name), "{}")
    return Path(folder).absolute()


def launched(*overrides, state="done", step=4):
    (planned,) = pin([job(*overrides)], fresh=False)
    freeze(planned, fresh=False)
    checkpoint(planned, step)
    write_state(planned.directory, State(state, 1))
    return planned


def publish(revision):
    snapshot = model(Cache.of().snapshot("Qwen/Qwen3-8B", revision))
    write(snapshot.parents[1] / "refs/main", revision)
    return snapshot


@pytest.mark.parametrize(
    ("file", "part"),
    list(zip(FILES, ("weights", "weights", "tokenizer", "chat template", "generation config"), strict=True)),
)
def test_a_site_path_with_other_contents_is_not_already_trained(file, part):
    write_site(f"models: {{smollm2_135m: {{path: {model('first')}}}}}")
    planned = launched(*LORA)
    write_site(f"models: {{smollm2_135m: {{path: {model('second')}}}}}")
    assert job(*LORA).id == planned.id
    write(f"second/{file}", '{"other": 1}')
    refusal = the_error(*LORA)
    assert (refusal.code, f"its {part} " in refusal.message) == ("model-changed", True)
    assert not findings(*LORA, code="model-changed", fresh=True)


def test_export_resume_branch_and_requeue_all_refuse_a_changed_base(rlrun):
    settings = (*LORA, f"model.path={model('base')}")
    planned = launched(*settings, state="failed", step=2)
    shutil.copytree("base", "copy")
    write("base/model.safetensors", "trained further")
    for command in (("export", planned.id, "out"), ("resume", planned.id)):
        refused = rlrun(*command)
        assert (refused.status, "model-changed" in refused.err) == (2, True)
    assert "not those that" in the_error(*settings, f"run.init_from={planned.id}").message
    assert subprocess.run(planned.directory / "run.sh").returncode == 1
    assert "changed after the launch" in RunFolder(planned.directory).state().reason
    # These weights are only text, so the converter gets as far as failing on them.
    assert "export-failed" in rlrun("export", planned.id, "out", "model.path=copy", "backend.python=false").err


def test_a_record_without_pins_is_held_to_the_digest_in_its_id(rlrun):
    planned = launched(*LORA, f"model.path={model('base')}")
    record = json.loads((planned.directory / "run.json").read_text())
    del record["pins"]
    write(planned.directory / "run.json", json.dumps(record))
    write("base/model.safetensors", "trained further")
    assert "model-changed" in rlrun("export", planned.id, "out").err


def test_a_run_keeps_its_revision_when_the_hub_moves_on(tmp_path, monkeypatch, rlrun):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    first = publish("a" * 40)
    planned = launched(*ON_THE_HUB)
    second = publish("b" * 40)

    def trains(*overrides, fresh=False):
        (pinned,) = pin([job(*ON_THE_HUB, *overrides)], fresh=fresh)
        return next(word.partition("=")[2] for word in pinned.command.args if ".model.path=" in word).strip("'\"")

    assert str(first) in (planned.directory / "run.sh").read_text()
    assert (trains("run.steps=8"), trains(fresh=True), trains("run.seed=1")) == (str(first), str(second), str(second))
    assert f"--lora-base={first}" in Source.of(RunFolder(planned.directory), None).converter(Path("out")).args
    shutil.rmtree(first)
    assert f"--revision {'a' * 40}" in " ".join(rlrun("export", planned.id, "out", "backend.python=true").err.split())
