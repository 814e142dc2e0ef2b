"""The trainer's variables and limits, as a person would have prepared them."""

from __future__ import annotations

import contextlib
import os
import resource
import subprocess
from collections.abc import Collection
from pathlib import Path

_SOURCE_AND_LIST = 'for script; do . "$script" >&2; done; exec env -0'
_OPEN_FILES = 65_536


def prepare(python: str, run_variables: Collection[str]) -> None:
    _allow_open_files()
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    # SLURM sets all three, and verl refuses to see more than one.
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        for name in {"ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"} - {*run_variables}:
            os.environ.pop(name, None)
    os.environ.update({name: value for name, value in activation(python).items() if name not in run_variables})


def _allow_open_files() -> None:
    # Each sample in flight is a connection. SLURM passes the login shell's limit on, and `ray start` keeps it.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def activation(python: str) -> dict[str, str]:
    """Return the variables that activate an interpreter's virtual or conda environment.

    Frameworks call `ninja` and `nvcc` by name, and conda packages set variables from scripts.
    """
    if not os.path.isabs(python):
        return {}
    programs = Path(python).parent
    prefix = programs.parent
    path = {"PATH": os.pathsep.join([str(programs), os.environ.get("PATH", os.defpath)])}
    if (prefix / "pyvenv.cfg").exists():
        return {**path, "VIRTUAL_ENV": str(prefix)}
    if not (prefix / "conda-meta").is_dir() or os.environ.get("CONDA_PREFIX") == str(prefix):
        return {}
    variables = {**path, "CONDA_PREFIX": str(prefix)}
    if scripts := sorted(prefix.glob("etc/conda/activate.d/*.sh")):
        command = ["bash", "-c", _SOURCE_AND_LIST, "activate", *map(str, scripts)]
        listing = subprocess.run(command, env={**os.environ, **variables}, stdout=subprocess.PIPE).stdout
        entries = (os.fsdecode(entry).partition("=") for entry in listing.split(b"\0") if entry)
        variables.update({name: value for name, _, value in entries})
    return variables
