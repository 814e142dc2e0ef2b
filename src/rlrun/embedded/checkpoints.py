"""Saving checkpoints atomically, and restoring them."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch

from rlrun.backends.embedded.options import CHECKPOINTS, MARKER, MODEL_LINK, TRAINER_STATE
from rlrun.embedded.policy import Policy
from rlrun.findings import RlrunError, error
from rlrun.runtime.checkpoints import flush_to_disk
from rlrun.runtime.files import follow_umask, write_atomically


class Checkpoints:
    """A run's checkpoints. `step_N` is a model folder with the optimiser's state; the marker names the newest."""

    def __init__(self, run_dir: Path, policy: Policy, tokenizer: Any, optimizer: torch.optim.Optimizer) -> None:
        self._run_dir, self._policy, self._tokenizer, self._optimizer = run_dir, policy, tokenizer, optimizer
        self._folder = (run_dir / MARKER.file).parent

    def restore(self) -> int:
        """Load the newest checkpoint, and return its step; 0 if there is none."""
        step = MARKER.saved_step(self._run_dir)
        if step and not (self._path(step) / TRAINER_STATE).is_file():
            message = f"The checkpoint {self._path(step)} is gone. Put it back, or start over with --fresh."
            raise RlrunError(error("missing-checkpoint", message))
        if step:
            self._policy.restore(self._path(step))
            state = torch.load(self._path(step) / TRAINER_STATE, map_location="cpu")
            self._optimizer.load_state_dict(state["optimizer"])
            # The number of threads decides the order of sums, and so the last bits of the weights.
            torch.set_num_threads(state["threads"])
        return step

    def save(self, step: int) -> None:
        partial = self._folder / ".partial"
        for leftover in (partial, self._path(step)):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir(parents=True)
        self._policy.save(partial)
        self._tokenizer.save_pretrained(partial)
        state = {"optimizer": self._optimizer.state_dict(), "threads": torch.get_num_threads()}
        torch.save(state, partial / TRAINER_STATE)
        follow_umask(partial)
        flush_to_disk(partial)
        partial.rename(self._path(step))
        self._link_model(step)
        write_atomically(self._run_dir / MARKER.file, f"{step}\n")

    def _path(self, step: int) -> Path:
        return self._folder / f"{CHECKPOINTS.prefix}{step:06d}"

    def _link_model(self, step: int) -> None:
        link, partial = self._run_dir / MODEL_LINK, self._run_dir / f".{MODEL_LINK}"
        if link.is_dir() and not link.is_symlink():  # A copy of the run folder that followed links.
            shutil.rmtree(link)
        partial.unlink(missing_ok=True)
        partial.symlink_to(self._path(step).relative_to(self._run_dir))
        partial.replace(link)
