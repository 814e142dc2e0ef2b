"""Packages that only some runs need beside Megatron."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from rlrun.backends import entry
from rlrun.backends.megatron import flags
from rlrun.config.schema import Run
from rlrun.findings import Finding, needs
from rlrun.probe.needs import Need

_ABSENT = 3
_FIND = f"""
import importlib.util, sys
sys.path = [folder for folder in sys.path if folder]
try:
    found = importlib.util.find_spec(sys.argv[1])
except ModuleNotFoundError:
    found = None
sys.exit(0 if found else {_ABSENT})
"""


@dataclass(frozen=True)
class Package:
    """The backend's interpreter is asked where it lies, and does not import it."""

    python: str
    path: str | None
    """Its PYTHONPATH, if not the shell's."""
    module: str
    name: str
    purpose: str
    otherwise: str
    """An override that does without it."""
    key: str = "backend.python"

    def check(self, *, use_network: bool) -> Finding | None:
        command = [self.python, "-B", "-c", _FIND, self.module]
        variables = {**os.environ, **({"PYTHONPATH": self.path} if self.path else {})}
        try:
            asked = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return None  # The interpreter is a need of its own.
        if asked.returncode != _ABSENT:
            return None
        message = (
            f"{self.purpose} takes {self.name}, which {self.python} lacks. "
            f"Run `{shlex.quote(self.python)} -m pip install {self.name}`, or add {self.otherwise}."
        )
        return needs("missing-package", message, self.key)


def package_needs(run: Run) -> Iterator[Need]:
    if not (python := run.backend.python):
        return
    if flags.converts_weights(run):
        path = entry.variables(run, run.backend.checkout).get("PYTHONPATH")
        purpose = "Converting model.path into Megatron's format"
        yield Package(python, path, "megatron.bridge", "megatron-bridge", purpose, "model.megatron_checkpoint=FOLDER")
    if run.native_args.get("async-save") and run.native_args.get("async-strategy") != "mcore":
        path, fix = run.variables.get("PYTHONPATH"), "native.megatron.async-save=false"
        yield Package(python, path, "nvidia_resiliency_ext", "nvidia-resiliency-ext", "An asynchronous save", fix)
