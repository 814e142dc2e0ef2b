"""The trainer's environment variables, as a person would have prepared them."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Collection
from pathlib import Path

_SOURCE_AND_LIST = 'for script; do . "$script" >&2; done; exec env -0'


def prepare(python: str, run_variables: Collection[str]) -> None:
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    # SLURM sets all three, and verl refuses to see more than one.
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        for name in {"ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"} - {*run_variables}:
            os.environ.pop(name, None)
    os.environ.update({name: value for name, value in activation(python).items() if name not in run_variables})


def activation(python: str) -> dict[str, str]:
    """Frameworks call `ninja` and `nvcc` by name, and conda packages set variables from scripts."""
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
