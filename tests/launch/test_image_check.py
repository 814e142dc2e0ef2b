"""The check of an image's keys inside the job, against real verl sources and with a trainer that only records."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rlrun import backends
from rlrun.runtime.image_check import CHECK_FILE, ImageCheck
from rlrun.runtime.state import log_path, read_state
from rlrun.store.freeze import freeze
from tests.helpers import findings, job, require_rig, typed, write
from tests.launch.cluster import SECRET, holders_of, in_apptainer, ray_run, variables
from tests.rigs.verl_config import RIG, composed

pytestmark = pytest.mark.heavy

TRAINER = """
    import json, os, sys
    given = dict(arg.lstrip("+").split("=", 1) for arg in sys.argv[1:])
    saves = given["trainer.default_local_dir"].strip("'")
    os.makedirs(saves, exist_ok=True)
    with open(f"{saves}/../starts.jsonl", "a") as file:
        print(json.dumps(sys.argv[1:]), file=file)
    with open(f"{saves}/../starts.jsonl") as file, open(f"{saves}/latest_checkpointed_iteration.txt", "w") as marker:
        marker.write(str(len(file.readlines()) if os.environ.get("ONE_STEP") else 2))
"""
SRUN = """
    #!/bin/bash
    # Stands in for pyxis. An image is a file that names a folder, and a tag's is under registry/.
    for word; do
      case $word in
        --container-image=/*) export PYTHONPATH=$(cat "${{word#*=}}") ;;
        --container-image=*) export PYTHONPATH=$(cat "{home}/registry/${{word#*=}}") ;;
        --container-*) ;;
        *) words+=("$word") ;;
      esac
    done
    exec {srun} "${{words[@]}}"
"""


def verl_run(nodes=1):
    """With a Ray address, rlrun starts no Ray of its own."""
    trainer = typed("backend.entrypoint", str(write("outputs/trainer.py", TRAINER)))
    return [*ray_run(nodes, 1)[:-2], trainer, *variables(RAY_ADDRESS="none"), "launcher=slurm"]


def source_of(version):
    require_rig(RIG.exists(), "verl is not installed: run `make rigs`")
    return str(RIG.resolve() / version)


def train_on(slurm, *settings):
    (run,) = slurm.rlrun("train", *settings, "--wait", "--json").json["runs"]
    folder = Path(run["dir"])
    assert folder.exists(), run["findings"]
    return folder, read_state(folder)


def commands(folder):
    file = folder / "starts.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


@pytest.fixture
def pyxis(slurm, tmp_path, monkeypatch):
    write("bin/srun", SRUN.format(home=tmp_path, srun=shutil.which("srun"))).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return typed("backend.python", sys.executable)


def test_an_older_image_fails_at_once_and_the_same_command_then_trains_on_its_keys(slurm, pyxis):
    image = write("verl.sqsh", source_of("0.4.1"))
    settings = (*verl_run(nodes=2), pyxis, "backend.container=verl.sqsh", "optim.micro_batch_tokens=8192")
    assert findings(*settings, code="checked-in-job", level="note")
    folder, state = train_on(slurm, *settings)
    assert (state.state, state.attempt, commands(folder)) == ("failed", 1, [])
    assert state.reason.startswith(f"{image} has verl 0.4.1, which lacks ")
    assert "Repeat the `train` command" in state.reason
    assert log_path(folder, 1).read_text().count("actor_rollout_ref.rollout.seed") == 1

    assert not findings(*settings, code="checked-in-job")
    again, state = train_on(slurm, *settings)
    assert (again, state.state, (folder / CHECK_FILE).exists()) == (folder, "done", False)
    (args,) = commands(folder)
    assert composed("0.4.1", args).trainer.nnodes == 2

    image.write_text(source_of("0.9.1"))
    assert job(*settings).run.installed is None


def test_a_tag_is_checked_by_every_run_since_it_may_have_moved(slurm, pyxis):
    tag = write("registry/verl:latest", source_of("0.9.1"))
    settings = (*verl_run(), pyxis, typed("backend.container", "verl:latest"))
    assert train_on(slurm, *settings)[1].state == "done"
    assert job(*settings).run.installed.version == "0.9.1"

    tag.write_text(source_of("0.4.1"))
    assert "verl:latest has verl 0.4.1" in train_on(slurm, *settings, "run.seed=5")[1].reason
    assert job(*settings).run.installed.version == "0.4.1"
    (note,) = findings(*settings, code="checked-in-job")
    assert Path(note.message.partition("delete ")[2].rstrip(".")).is_file()


def test_the_keys_come_from_a_path_that_only_the_image_has(slurm, monkeypatch, tmp_path):
    *container, mounts = in_apptainer(monkeypatch)
    Path("image/opt/verl").mkdir(parents=True)
    mounted = [*json.loads(mounts.partition("=")[2]), f"{source_of('0.4.1')}:/opt/verl"]
    packages = str(Path(pytest.__file__).parents[1])  # For Hydra.
    settings = [*verl_run(), *container, f"backend.mounts={json.dumps([*mounted, packages])}"]
    settings += variables(PYTHONPATH=f"/opt/verl:{packages}")
    assert "has verl 0.4.1" in train_on(slurm, *settings)[1].reason
    assert list(job(*settings).run.installed.sources) == [str(tmp_path / "image")]


@pytest.fixture
def frozen(monkeypatch, tmp_path):
    """Freezes a run of two attempts, whose inspector has the given body, for an `apptainer` that only passes it on."""
    write("bin/apptainer", '#!/bin/sh\nwhile [ "$1" != sh ]; do shift; done; exec "$@"').chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("JUDGE", SECRET)

    def make(body, *more):
        source = f"import os, time\ndef describe(install):\n  print(1, file=open('{tmp_path}/asked', 'a'))\n  {body}"
        monkeypatch.setattr(backends.get("verl"), "inspector", write("inspector/asker.py", source))
        write("verl.sif", "")
        settings = ["launcher=local", "backend.container=verl.sif", typed("backend.python", sys.executable)]
        planned = job(*verl_run(), *settings, "run.secrets=[JUDGE]", *variables(ONE_STEP=1), *more)
        freeze(planned, fresh=False)
        shutil.rmtree("inspector")
        return planned.directory

    return make


def start(folder):
    subprocess.run(["sh", folder / "run.sh"], timeout=120)
    return read_state(folder)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("raise ImportError(os.environ['JUDGE'])", "ImportError: [secret]"),
        ("os._exit(7)", "exited with status 7"),
        ("time.sleep(100)", "no answer in 2 s"),
    ],
)
def test_a_run_goes_on_if_the_inspector_cannot_answer_and_does_not_ask_again(frozen, body, words):
    folder = frozen(body)
    if "sleep" in body:
        write(folder / CHECK_FILE, json.dumps(json.loads((folder / CHECK_FILE).read_text()) | {"seconds": 2}))
    assert (start(folder).state, len(commands(folder)), Path("asked").read_text()) == ("done", 2, "1\n")
    assert (words in log_path(folder, 1).read_text(), holders_of(SECRET, "outputs")) == (True, [])


def test_a_replaced_image_is_checked_again_and_not_retried_though_the_run_has_a_checkpoint(frozen, tmp_path):
    image = str(tmp_path / "verl.sif")
    body = f"assert os.path.getsize({image!r}); return {{'version': '0.1', 'tables': {{'fsdp': {{}}}}}}"
    folder = frozen(body, "launcher.retries=3")
    write("outputs/trainer.py", f"{TRAINER}\n    open({image!r}, 'w').write('new')")
    state = start(folder)
    assert (state.state, state.attempt, "has verl 0.1, which lacks" in state.reason) == ("failed", 2, True)


def test_hydra_needs_a_key_without_a_plus_in_its_config():
    check = ImageCheck("image", "verl", "", "fsdp", ["a", "b", "c.d", "c.e", "f"], ["a", "c.d"], "", None)
    assert check.missing({"fsdp": {"a": ["+int"], "b": ["+int"], "c.*": ["any"]}}) == ["a", "c.d", "f"]


@pytest.mark.parametrize("backend", ["megatron", "skyrl", "slime"])
def test_every_framework_gets_its_keys_checked(backend):
    inside = ["backend.container=x.sif", "backend.python=/inside/python", "backend.checkout=/inside/tree"]
    planned = job("model=qwen3_4b", "env=gsm8k", "hardware=1x8h100", f"backend={backend}", *inside)
    freeze(planned, fresh=False)
    check = ImageCheck(**json.loads((planned.directory / CHECK_FILE).read_text()))
    table = backends.get(backend).table(planned.run).entries
    assert (len(check.keys) > 30, check.missing({"any": table}), check.missing({})) == (True, [], check.keys)
    assert (planned.directory / check.inspector).is_file()
