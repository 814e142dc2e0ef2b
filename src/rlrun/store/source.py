"""A stored checkpoint that weights are taken from, by an export or by a branch."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from rlrun import backends
from rlrun.backends.weights import Converter, Export
from rlrun.config.schema import Run
from rlrun.findings import Finding, RlrunError
from rlrun.runtime.checkpoints import Checkpoint, CheckpointLayout
from rlrun.runtime.state import SaveMarker
from rlrun.store.checkpoints import choose_checkpoint
from rlrun.store.folder import RunFolder
from rlrun.store.parent import as_trained, read_parent


@dataclass(frozen=True)
class Source:
    """One whole checkpoint, with what is needed to read it."""

    run_dir: Path
    run: Run
    """As its backend saw it."""
    marker: SaveMarker
    layout: CheckpointLayout
    checkpoint: Checkpoint

    @classmethod
    def of(cls, folder: RunFolder, step: int | None, key: str | None = None) -> Source:
        """The newest, if no step is given. `key` is the one that named the run."""
        record = folder.read()
        checkpoint = choose_checkpoint(folder, record, step, key)
        layout = backends.get(record.run.backend.name).checkpoint_layout(record.run)
        assert layout is not None
        run = as_trained(record.run, read_parent(folder.path), folder.path)
        return cls(folder.path, run, record.marker, layout, checkpoint)

    def converter(self, target: Path, *, copy: Path | None = None, merge_lora: bool = True) -> Converter:
        """`copy` is read in place of the checkpoint."""
        export = Export(self.run_dir, copy or self.checkpoint.path, target, merge_lora)
        converter = backends.get(self.run.backend.name).converter(self.run, export)
        if isinstance(converter, Finding):
            raise RlrunError(converter)
        return converter

    def has_its_interpreter(self) -> bool:
        """Whether the install that trained it is on this machine. An image is taken to hold what it held."""
        backend = self.run.backend
        if backend.container:
            return not os.path.isabs(backend.container) or os.path.exists(backend.container)
        has_python = backend.python is None or shutil.which(backend.python) is not None
        return has_python and (backend.checkout is None or os.path.isdir(backend.checkout))
