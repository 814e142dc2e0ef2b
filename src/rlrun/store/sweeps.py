"""Which sweeps a run belongs to. Each run folder says so itself, so that a copied folder still does."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from rlrun.runtime.files import write_atomically

SWEEPS_FOLDER = "sweeps"
SHARED_FOLDER = ".sweeps"
"""Under the root: each sweep's limits, and the log of what carries it on in the background."""


@dataclass(frozen=True)
class SweepTag:
    """The name, id and axes of a sweep, as each of its runs records them."""

    name: str
    """The option of `sweep=`, or "sweep"."""
    id: str
    """The name and a hash of the runs' ids: a wider grid is another sweep, which shares runs with the first."""
    axes: tuple[str, ...]
    """The keys and groups that vary."""

    @classmethod
    def of(cls, name: str, run_ids: Iterable[str], axes: Iterable[str]) -> SweepTag:
        digest = hashlib.sha256(" ".join(sorted(run_ids)).encode()).hexdigest()[:6]
        return cls(name, f"{re.sub(r'[^A-Za-z0-9_]+', '_', name)[:64]}-{digest}", tuple(axes))


def join_sweep(run_dir: Path, sweep: SweepTag) -> None:
    file = run_dir / SWEEPS_FOLDER / f"{sweep.id}.json"
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        write_atomically(file, json.dumps(asdict(sweep)) + "\n")


def sweeps_of(run_dir: Path) -> list[SweepTag]:
    found = []
    for name in sorted(glob.glob("*.json", root_dir=run_dir / SWEEPS_FOLDER)):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            saved = json.loads((run_dir / SWEEPS_FOLDER / name).read_bytes())
            found.append(SweepTag(saved["name"], saved["id"], tuple(saved["axes"])))
    return found
