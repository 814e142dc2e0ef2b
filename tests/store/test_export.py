import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rlrun.config.overrides import format_value, literal
from tests.helpers import AWKWARD, alive, wait_until, write, write_site
from tests.store.saving import program, save, stored


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def step_in(folder):
    return json.loads(Path(folder, "model.safetensors").read_text())["step"]


def test_a_killed_export_leaves_no_target_and_the_next_one_succeeds(rlrun):
    run_dir = stored()
    before = contents(run_dir)
    stuck = program("stuck", f'mkdir "$4"; echo torn > "$4/part.safetensors"; touch {Path.cwd()}/begun; exec sleep 600')
    command = [sys.executable, "-m", "rlrun", "export", run_dir, "models/mine", f"backend.python={stuck}"]
    with subprocess.Popen(command) as first:
        try:
            wait_until(Path("begun").exists)
            converter = psutil.Process(first.pid).children(recursive=True)
            assert "Another export is writing" in rlrun("export", run_dir, "models/mine").err
        finally:
            first.kill()
    wait_until(lambda: not alive(converter))
    assert not Path("models/mine").exists()
    assert rlrun("export", run_dir, "models/mine").status == 0
    assert sorted(os.listdir("models/mine")) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert os.listdir("models") == ["mine"]
    assert contents(run_dir) == before


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        ('cp -r "$3" "$4"; exit 3', "exited with status 3"),
        ('mkdir "$4"; touch "$4/config.json"', "wrote no weights"),
        ('cp -r "$3" "$4"; rm -r "$3"', "removed meanwhile"),
        ('rm -r "$3"; exit 1', "removed meanwhile"),
    ],
)
def test_a_failed_conversion_leaves_nothing(rlrun, script, fault):
    result = rlrun("export", stored(), "models/mine", f"backend.python={program('broken', script)}", "--json")
    assert result.status == 1
    assert fault in result.json["findings"][0]["message"]
    assert os.listdir("models") == []


def test_an_export_outlasts_the_pruning_of_its_checkpoint(rlrun):
    run_dir = stored()
    slow = program("slow", f'rm -r {run_dir}/checkpoints/step_000002; cp -r "$3" "$4"')
    assert rlrun("export", f"{run_dir}@2", "models/mine", f"backend.python={slow}").status == 0
    assert (step_in("models/mine"), os.listdir("models")) == (2, ["mine"])


@pytest.mark.parametrize("can_link", [True, False])
def test_the_export_of_a_write_protected_run_is_its_owners_to_change(rlrun, monkeypatch, can_link):
    def another_file_system(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    checkpoint = stored() / "checkpoints/step_000004"
    subprocess.run(["chmod", "-R", "a-w", checkpoint], check=True)
    if not can_link:
        monkeypatch.setattr(os, "link", another_file_system)
    assert rlrun("export", "tiny-copy", "model").status == 0
    assert all(path.stat().st_mode & 0o200 for path in (Path("model"), *Path("model").iterdir()))
    assert not Path("model/model.safetensors").samefile(checkpoint / "model.safetensors")


def test_only_a_whole_checkpoint_is_exported(rlrun):
    run_dir = stored()
    save(run_dir, 6)
    write(run_dir / "checkpoints/latest", "4")
    assert rlrun("export", "tiny-copy", "newest").status == 0
    assert step_in("newest") == 4
    assert f"only at 2, 4. Use {run_dir.name}@4." in rlrun("export", "tiny-copy@6", "torn").err


def test_what_is_refused_is_left_as_it_was(rlrun):
    run_dir = stored()
    write("taken/notes.txt", "mine")
    before = contents(".")
    for arguments, code in [
        (["taken"], "target-exists"),
        (["taken/notes.txt"], "target-exists"),
        (["taken/notes.txt/model"], "unwritable-target"),
        ([run_dir / "checkpoints/step_000001"], "unwritable-target"),
        (["new", "--adapters"], "usage"),
        (["new", "optim.lr=1"], "usage"),
        (["new", "another"], "usage"),
        (["new", "backend.python=/no/python"], "missing-path"),
    ]:
        result = rlrun("export", "tiny-copy", *arguments, "--json")
        assert (result.status, result.json["findings"][0]["code"]) == (2, code)
    assert contents(".") == before
    assert not Path("new").exists()


def test_an_empty_folder_a_link_and_awkward_names_will_do(rlrun):
    run_dir = stored(f"run.root={format_value(literal(AWKWARD))}", "run.name=v@1")
    Path("empty").mkdir()
    Path("link").symlink_to("empty")
    assert rlrun("export", "v@1@2", "link", "--root", AWKWARD).status == 0
    assert rlrun("export", run_dir, f"{AWKWARD} model").status == 0
    assert (step_in("empty"), step_in(f"{AWKWARD} model")) == (2, 4)
    assert not list(Path().rglob("pwned"))


def test_this_sites_install_replaces_one_that_is_gone(rlrun):
    gone = program("gone", "exit 1")
    run_dir = stored(f"backend.python={gone}")
    gone.unlink()
    assert f"needs {gone}, which this machine lacks" in rlrun("export", run_dir, "model").err
    here = program("here", 'cp -r "$3" "$4"; touch "$4/by-this-site"')
    write_site(f"backends: {{embedded: {{python: {here}}}}}")
    assert rlrun("export", run_dir, "model").status == 0
    assert Path("model/by-this-site").exists()


@pytest.mark.parametrize(
    ("runtime", "overrides", "mounts"),
    [
        ("apptainer", [], "--bind={run}:{run} --bind={work}:{work} --bind=/data:/in"),
        ("srun", ["launcher=slurm", "launcher.account=lab"], "{run}:{run},{work}:{work},/data:/in"),
    ],
)
def test_the_converter_runs_in_the_backends_container(rlrun, monkeypatch, runtime, overrides, mounts):
    program(f"bin/{runtime}", f'echo "$@" > {Path.cwd()}/asked; while [ "$1" != sh ]; do shift; done; exec "$@"')
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    run_dir = stored(
        "backend.container=image:1", f"backend.python={sys.executable}", "backend.mounts=/data:/in", *overrides
    )
    moved = Path(shutil.move(run_dir, "moved")).absolute()
    shutil.rmtree("outputs")
    assert rlrun("export", moved, "model").status == 0
    asked = Path("asked").read_text()
    assert mounts.format(run=moved, work=Path(".model.exporting").absolute()) in asked
    assert "outputs" not in asked
    assert ("--account=lab" in asked) == (runtime == "srun")
    assert step_in("model") == 4
