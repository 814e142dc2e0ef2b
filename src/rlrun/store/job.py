"""A run that is ready to be frozen."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rlrun.backends.base import Command, Facts
from rlrun.config.schema import Run
from rlrun.runtime.base_model import Pin
from rlrun.runtime.limits import Limits, SweepLimits
from rlrun.store.base_model import pinned
from rlrun.store.checkpoints import Parent, Source, as_trained
from rlrun.store.sweeps import SweepTag


@dataclass(frozen=True)
class Job:
    """A planned run with its command and folder, ready to be frozen and launched."""

    id: str
    name: str
    directory: Path
    run: Run
    facts: Facts
    command: Command
    overrides: Sequence[str]
    sweep: SweepTag | None = None
    companion: Sequence[str] = ()
    """A command that runs beside the trainer, until its standard input closes. Its failure stops nothing."""
    is_frozen: bool = False
    """Whether it was read back from its folder, which is then launched as it is."""
    composition: Callable[[], Mapping[str, Any]] = field(default=dict, compare=False)
    """Gives what `train --from` needs of the config files."""
    parent: Parent | None = None
    source: Source | None = None
    """The parent's checkpoint, if the folder has yet to be given a copy."""
    pins: Mapping[str, Pin] = field(default_factory=dict)
    """The weights and the tokenizer that it starts from, by key. The launch fills them in."""
    finished: Sequence[int] = ()
    """The lengths at which its folder has been done. Freezing fills them in."""
    limits: Limits = field(default_factory=Limits)
    sweep_limits: SweepLimits | None = field(default=None, compare=False)
    """What is to be in the file that `limits` names."""
    joins: Sequence[SweepTag] = ()
    """Earlier sweeps to which it adds a seed."""

    def within(self, sweep: SweepLimits, until: int | None = None) -> Job:
        return replace(self, limits=Limits(self.limits.rules, until, sweep.file), sweep_limits=sweep)

    def as_trained(self) -> Run:
        return pinned(as_trained(self.run, self.parent, self.directory), self.pins)

    def to_json(self) -> dict[str, Any]:
        """Return the fields that the plan and `run.json` share."""
        return {
            "id": self.id,
            "name": self.name,
            "backend": self.run.backend.name,
            "launcher": self.run.launcher.name,
            "sweep": self.sweep and self.sweep.id,
            "parent": self.parent and asdict(self.parent),
            "steps": self.facts.steps,
            "overrides": list(self.overrides),
            "config": self.run.model_dump(),
            "entrypoint": self.command.entrypoint,
            "args": self.command.args,
            "variables": dict(self.command.variables),
            "command": self.command.argv,
            "starts": self.command.starts,
            "workdir": self.command.directory,
        }
