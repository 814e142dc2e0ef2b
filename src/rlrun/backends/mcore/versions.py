"""A tree of a trainer that takes Megatron's flags."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rlrun.backends.native.table import Entries, KeyTable
from rlrun.backends.native.version import Version
from rlrun.config.types import NativeValue


@dataclass(frozen=True, kw_only=True, eq=False)
class FlagsVersion(Version):
    """Its table has no defaults, as the rules ask whether a flag is on the command line. `defaults` has them."""

    preset_flags: Mapping[str, NativeValue | None] = field(default_factory=dict)
    """As `without_key`, for the flags that rlrun's presets give as native keys."""

    @property
    def is_other_tree(self) -> bool:
        """Whether an install was read, and is not the tree that the rules were taken from."""
        return self.installed is not None and self.installed.release in (None, "unverified")

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        """The defaults that the install's source writes out."""
        defaults = super().table().defaults
        return {name: value for name, value in defaults.items() if value is not None}

    @cached_property
    def lacking_preset_flags(self) -> Mapping[str, NativeValue | None]:
        return {name: value for name, value in self.preset_flags.items() if not self.has(name)}

    def has(self, name: str) -> bool:
        return self.table().has(self.key_name(name))

    def table(self, engine: str | None = None) -> KeyTable:
        return self._flags

    def borrowed(self, own: KeyTable) -> Entries:
        """Return the recorded flags that stand in for those which were not read."""
        return {}

    @cached_property
    def _flags(self) -> KeyTable:
        own = super().table()
        if not own.is_installed:
            return own
        entries = {name: [kind, None, own.choices(name)] for name, (kind, *_) in own.entries.items()}
        return replace(own, entries={**self.borrowed(own), **entries})
