"""rlrun as users get it: installed in another environment, and run outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.helpers import HEADLINE, ROOT, TINY, job

pytestmark = pytest.mark.heavy


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def clone():
    shutil.copytree(ROOT, "clone", ignore=shutil.ignore_patterns(".*", "__pycache__", "outputs", "dist"))
    git = [
        "git",
        "-C",
        "clone",
        "-c",
        "user.name=rlrun",
        "-c",
        "user.email=rlrun@localhost",
        "-c",
        "commit.gpgsign=false",
    ]
    for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *step)
    return Path("clone").absolute()


def from_wheel(clone):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", clone)  # By way of the sdist.
    return next(Path("dist").glob("*.whl"))


@pytest.mark.parametrize("source", [from_wheel, lambda clone: f"git+{clone.as_uri()}"], ids=["wheel", "git"])
def test_an_installed_package_plans_and_trains(clone, source):
    venv.create("env")
    # The dependencies are borrowed. A .pth file adds a folder, but not the editable rlrun that it points to.
    (next(Path("env/lib").glob("*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        "env/bin/python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        source(clone),
    )
    shutil.rmtree(clone)
    assert run("env/bin/python", "-c", "import rlrun; print(rlrun.__file__)").startswith(str(Path("env").absolute()))

    (planned,) = json.loads(run("env/bin/train", *HEADLINE, "--dry-run", "--json"))["runs"]
    assert planned["args"] == job(*HEADLINE).command.args
    assert "launcher=local" in run("env/bin/rlrun", "list")
    assert "site.yaml" in run("env/bin/rlrun", "init")
    assert json.loads(run("env/bin/train", *TINY, "run.steps=2", "--json"))["runs"][0]["state"] == "done"
