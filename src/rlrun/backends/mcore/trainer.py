"""What the two trainers that take Megatron's flags do alike with a user's own tree."""

from __future__ import annotations

import hashlib
import json
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path

from rlrun.backends.base import Facts
from rlrun.backends.framework import FrameworkBackend
from rlrun.backends.mcore.versions import FlagsVersion
from rlrun.config.schema import Run
from rlrun.findings import Finding, error


class FlagsBackend(FrameworkBackend):
    """A backend whose trainer parses its command line with argparse."""

    @abstractmethod
    def version_of(self, run: Run) -> FlagsVersion: ...

    def install_digest(self, run: Run) -> str | None:
        version = self.version_of(run)
        if not version.is_other_tree:
            return None
        defaults = {name: value for name, value in version.defaults.items() if not self.leaves_maths_alone(name)}
        return hashlib.sha256(json.dumps(defaults, sort_keys=True).encode()).hexdigest()[:16]

    def check(self, run: Run, facts: Facts) -> Iterator[Finding]:
        yield from super().check(self.without_spare_flags(run), facts)
        version = self.version_of(run)
        for name, value, keys in self.managed(run, facts.steps, Path()) if version.is_other_tree else ():
            if value is False and version.defaults.get(name) is True:
                message = f"{keys[0]} needs --{name} off, but in {version.table().title} it is on without being given."
                yield error("unsupported", message, *keys)

    def without_spare_flags(self, run: Run) -> Run:
        """Turn off the presets' native flags that the install lacks, and can do without."""
        native, lacking = run.native_args, self.version_of(run).lacking_preset_flags
        spare = {name: False for name, usual in lacking.items() if name in native and usual in (None, native[name])}
        return run.with_values({"native": {**run.native, run.backend.name: {**native, **spare}}}) if spare else run
