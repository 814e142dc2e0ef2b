"""An import as text: the file, the round trip, the findings, and what to type next."""

from __future__ import annotations

import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlrun import backends
from rlrun.cli import output
from rlrun.config.overrides import format_value
from rlrun.findings import count
from rlrun.importer.importing import Imported
from rlrun.importer.round_trip import DIFFERENCES, Line


def print_import(imported: Imported) -> None:
    files = " and ".join(output.short_path(path.absolute()) for path in imported.files)
    runs = count(len(imported.script_args), "run")
    source = f", from {output.short_path(Path(imported.checkout))}" if imported.checkout else ""
    print(f"Wrote {files}: {runs} on {backends.get(imported.backend).title} {imported.version}{source}.")
    if imported.lines:
        _print_round_trip(imported.lines)
    else:
        print("\nIt does not plan yet, so it could not be compared with the script.")
    if imported.findings:
        print()
        output.print_findings(imported.findings, sys.stdout)
    print(f"\nNext: {shlex.join(['train', *imported.overrides, '--dry-run'])}")


def _print_round_trip(lines: Sequence[Line]) -> None:
    tally, given = Counter(line.verdict for line in lines), {line.name for line in lines if line.place}
    print(
        f"\nPlanned again, {tally['same']} of the script's {count(len(given), 'argument')} are the same, "
        f"and {tally['default']} of the framework's defaults are written out."
    )
    for verdict, heading in DIFFERENCES.items():
        own = [line for line in lines if line.verdict == verdict]
        if own:
            print(f"\n{heading}:")
        for line in own:
            if verdict == "added":
                change = _shown(line.planned)
            elif verdict in ("open", "secret", "null", "unread", "run-folder", "lost"):
                change = _shown(line.script)
            else:
                change = f"{_shown(line.script)} -> {_shown(line.planned)}"
            details = "; ".join(filter(None, [line.place, line.reason]))
            print(output.printable(f"  {line.name}  {change}{f'  ({details})' if details else ''}"))


def _shown(value: Any) -> str:
    if value is None:
        return "none"
    return value if isinstance(value, str) else format_value(value)
