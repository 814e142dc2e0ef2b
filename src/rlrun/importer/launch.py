"""A script as it was read: the trainers that it starts."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlrun.findings import Finding
from rlrun.importer.shell.source import Place
from rlrun.importer.shell.state import Field
from rlrun.importer.shell.unknowns import Unknown, Unknowns


@dataclass(frozen=True)
class Launch:
    backend: str
    entrypoint: str
    arguments: Sequence[Field]
    open_lists: Sequence[Unknown]
    """Further arguments, which cannot be known."""
    variables: Mapping[str, str]
    hints: Mapping[str, Any]
    directory: str
    place: Place
    is_partial: bool = False
    """Whether the script only sets option strings, for another to start the trainer with."""

    @property
    def words(self) -> list[str]:
        return [argument.text for argument in self.arguments]


@dataclass
class Script:
    path: str
    unknowns: Unknowns = field(default_factory=Unknowns)
    launches: list[Launch] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)
    missing_sources: list[str] = field(default_factory=list)

    def places_of(self, spelling: str) -> list[Place]:
        """The lines that write a native key. An argument that comes from a variable has only the command's."""
        written = re.compile(rf"^[^#]*(?<![\w.-]){re.escape(spelling)}(?![\w.-])")
        lines = (
            (Place(path, at), line)
            for path, text in self.texts.items()
            if spelling in text
            for at, line in enumerate(text.split("\n"), 1)
        )
        return [place for place, line in lines if spelling in line and written.match(line)]
