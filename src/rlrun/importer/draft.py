"""One launch on its way to an experiment: options, and dotted keys."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlrun.backends.importing import USUAL_NODE_GPUS, ImportState, Reader, readers
from rlrun.config import keys
from rlrun.findings import Finding
from rlrun.importer.arguments import Arguments
from rlrun.importer.launch import Launch

_STAND_INS = {
    "hardware.gpus_per_node": USUAL_NODE_GPUS,
    "rollout.max_prompt_tokens": 1024,
    "rollout.max_response_tokens": 1024,
    "rollout.max_total_tokens": 16384,
    "optim.micro_batch_tokens": 16384,
}


@dataclass
class Draft:
    launch: Launch
    version: str
    arguments: Arguments
    reading: ImportState
    options: dict[str, str] = field(default_factory=dict)
    base: Mapping[str, Any] = field(default_factory=dict)
    """What the options set."""
    values: dict[str, Any] = field(default_factory=dict)
    """Every key that must have a certain value, also where the options give it that."""
    unsettled: dict[str, str] = field(default_factory=dict)
    """The keys that are left for the user, each with its hole or its reason."""
    defaulted: set[str] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)
    """Native keys whose values no Run gives."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def reader(self) -> Reader:
        return readers()[self.launch.backend]

    @property
    def stand_ins(self) -> dict[str, Any]:
        """Values for the keys that are left open, so that all the others can be checked. A native key is left out."""

        def stand_in(key: str) -> Any:
            usual = _STAND_INS.get(key, keys.DEFAULTS.get(key))
            return usual if usual is not None else "<site.open>" if keys.takes_text(key) else 1

        return {key: stand_in(key) if key in keys.FIELDS else None for key in self.unsettled}

    def native_key(self, name: str) -> str:
        return f"native.{self.launch.backend}.{name}"

    def parsed(self, arguments: Iterable[Sequence[str]]) -> Iterator[tuple[str, Any]]:
        """Planned arguments, read as the script's were."""
        return ((name, value) for words in arguments for name, value, _ in self.reader.parse(words, self.version))
