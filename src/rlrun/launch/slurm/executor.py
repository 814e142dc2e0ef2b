"""Submitting through Submitit. Its pickles are left out, so a node needs neither it nor rlrun's Python."""

from __future__ import annotations

import contextlib
import io
import tempfile
from collections.abc import Sequence
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from rlrun.launch.slurm.client import SlurmError, interfering_variables
from rlrun.probe.hub import absolute_caches


class _ScriptExecutor(submitit.SlurmExecutor):
    """An executor for rlrun's script. Submitit's own runs its unpickler under srun, and misquotes sbatch lines."""

    def __init__(self, folder: str, script: Path, arguments: Sequence[str]) -> None:
        super().__init__(folder)
        self._script, self._arguments = script, arguments

    def submit_script(self) -> str:
        return str(self._submit_command("").job_id)

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        unset = [word for name in interfering_variables() for word in ("-u", name)]
        caches = [f"{name}={path}" for name, path in absolute_caches().items()]
        return ["env", *unset, *caches, "sbatch", *self._arguments, str(self._script)]


def submit(script: Path, arguments: Sequence[str]) -> str:
    """Submit a script, and return the job's id."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            return _ScriptExecutor(scratch, script, arguments).submit_script()
        except (FailedJobError, RuntimeError) as problem:
            raise SlurmError(complaint.getvalue().strip() or str(problem)) from problem
