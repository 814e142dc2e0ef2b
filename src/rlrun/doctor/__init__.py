"""`rlrun doctor`: whether what the site file names is there, and works."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rlrun.doctor import frameworks, site
from rlrun.doctor.checkup import Check, Checkup

__all__ = ["Check", "examine"]


def examine(config_dirs: Sequence[str], backends: Sequence[str] = ()) -> Iterator[Check]:
    """Yield the checks one by one, since a framework is slow to import. With `backends`, check only their installs."""
    checkup = Checkup(config_dirs)
    if not backends:
        yield from site.check_machine(checkup)
        yield from site.check_paths(checkup)
        yield from site.check_schedulers(checkup)
    yield from frameworks.check_installs(checkup, backends)
