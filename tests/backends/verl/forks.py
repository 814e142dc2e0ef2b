"""Copies of a release of verl, to be edited as a fork would."""

import os
import shutil
from pathlib import Path

from tests.helpers import require_rig
from tests.rigs.verl_config import folder_of


def fork_of(version, folder="fork"):
    source = folder_of(version) / "verl"
    require_rig(source.is_dir(), "verl is not installed: run `make rigs`")
    shutil.copytree(source, Path(folder, "verl"), ignore=shutil.ignore_patterns("__pycache__", "third_party"))
    return os.path.abspath(folder)


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new, 1))
