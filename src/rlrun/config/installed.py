"""What was read from the framework that a run will use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Installed:
    """What an inspector found in one install."""

    version: str | None
    """The number that it gives itself."""
    tables: Mapping[str, Any]
    """Its key table for each training engine."""
    sources: Mapping[str, str | None] = field(default_factory=dict)
    """The files that they were read from, each with its stamp at the time."""
    release: str | None = None
    """The recorded release that it is a variant of, where its number does not tell."""
    entrypoint: str | None = None
    """The entry point whose own keys the tables have, if they are known."""
