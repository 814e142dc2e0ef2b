"""The check, inside a job, that an image's framework has the command's keys. Planning could not read that image."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrun.runtime.files import stamp, write_atomically
from rlrun.runtime.secrets import without_secret_defaults

FOLDER = "inspection"
CHECK_FILE, QUESTION_FILE, DRIVER_FILE = f"{FOLDER}/check.json", f"{FOLDER}/question.json", f"{FOLDER}/inspection.py"
CHECKED_FILE = f"{FOLDER}/checked"
"""Spares a requeued run the check."""
_STAMP_FILE = f"{FOLDER}/image-stamp"
_KEYS_IN_A_REASON = 5


@dataclass(frozen=True)
class ImageCheck:
    """`check.json`: what a run's command needs of its image."""

    image: str
    framework: str
    inspector: str
    """Relative to the run folder."""
    engine: str
    keys: Sequence[str]
    config_keys: Sequence[str]
    """Those of the keys that Hydra is given without a `+`."""
    tables_file: str
    """Where later plans look for the image's keys."""
    checkout: str | None
    """The framework's source tree, if it is mounted from outside the image."""
    seconds: int = 300

    def command(self, python: str, run_dir: Path, answer_file: Path) -> list[str]:
        files = (run_dir / DRIVER_FILE, run_dir / self.inspector, run_dir / QUESTION_FILE, answer_file)
        return [python, *map(str, files)]

    def missing(self, tables: Mapping[str, Any]) -> list[str]:
        table: Mapping[str, Any] = tables.get(self.engine) or next(iter(tables.values()), {})
        open_sections = tuple(name.removesuffix("*") for name in table if name.endswith(".*"))

        def has(name: str) -> bool:
            if name in self.config_keys:
                return name in table and not table[name][0].startswith("+")
            return name in table or name.startswith(open_sections)

        return [name for name in self.keys if not has(name)]

    def refusal(self, version: str | None, missing: Sequence[str], most: int = _KEYS_IN_A_REASON) -> str:
        more = f" and {len(missing) - most} more keys" if len(missing) > most else ""
        return (
            f"{self.image} has {self.framework} {version or 'with no version number'}, which lacks "
            f"{', '.join(missing[:most])}{more}. Repeat the `train` command, which now plans for the image's own keys"
        )

    def keep(self, run_dir: Path, answer: Mapping[str, Any]) -> None:
        """Leave the answer for later plans, with stamps of only those of its sources that they can see."""
        outside = (path for path in answer.get("sources", ()) if self.checkout and path.startswith(f"{self.checkout}/"))
        sources = {path: stamp(path) for path in outside}
        sources[self.image] = (run_dir / _STAMP_FILE).read_text() or None
        tables = without_secret_defaults(answer["tables"])
        write_atomically(Path(self.tables_file), json.dumps({**answer, "sources": sources, "tables": tables}))


def read_check(run_dir: Path) -> ImageCheck | None:
    try:
        return ImageCheck(**json.loads((run_dir / CHECK_FILE).read_bytes()))
    except FileNotFoundError:
        return None


def is_due(run_dir: Path) -> bool:
    """Tell whether this attempt has to check its image. This is for the supervisor, as a node cannot see the image."""
    if (check := read_check(run_dir)) is None:
        return False
    now = stamp(check.image) or ""
    with contextlib.suppress(FileNotFoundError):
        if (run_dir / _STAMP_FILE).read_text() == now:
            return run_dir / CHECKED_FILE not in (run_dir / FOLDER).iterdir()  # NFS caches a missing file.
    (run_dir / CHECKED_FILE).unlink(missing_ok=True)
    write_atomically(run_dir / _STAMP_FILE, now)
    return True
