"""Plain text for people and JSON for programs. Users' text is never read as markup."""

from __future__ import annotations

import io
import itertools
import json
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from rlrun.findings import Finding, RlrunError, error, relative_path
from rlrun.runtime.metrics import for_json

FAILED, REFUSED, INTERRUPTED = 1, 2, 130

_COLORS = {
    "error": 31,
    "failed": 31,
    "needs": 35,
    "warning": 33,
    "cancelled": 33,
    "note": 36,
    "done": 32,
    "stopped": 36,
}
_INDENT = " " * 9


def tolerate_any_text() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def width() -> int:
    return max(60, min(shutil.get_terminal_size((110, 24)).columns, 120))


def print_json(value: Any) -> None:
    """Print a value as JSON. If its `runs` are an iterator, they are written one at a time and never held whole."""
    if not (isinstance(value, dict) and isinstance(value.get("runs"), Iterator)):
        print(json.dumps(value, indent=1))
        return
    first = list(itertools.islice(value["runs"], 2))
    if len(first) < 2:
        print_json({**value, "runs": first})
        return
    # A sweep gets one line a run, since `indent` turns off json's fast encoder.
    for number, run in enumerate(itertools.chain(first, value["runs"])):
        print("," if number else '{\n "runs": [', json.dumps(run, check_circular=False), sep="\n  ", end="")
    others = (f",\n {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items() if key != "runs")
    print("\n ]", *others, "\n}", sep="")


def print_runs_json(runs: list[dict[str, Any]], findings: Iterable[Finding]) -> None:
    print_json({"runs": runs, "findings": [finding.to_json() for finding in findings]})


def print_json_stream(name: str, items: Iterable[Any], findings: Callable[[], Iterable[Finding]]) -> None:
    """Print items that may not fit in memory, a line each, and then the findings that reading them gave."""
    print(f'{{"{name}": [', end="")
    for number, item in enumerate(items):
        print("," if number else "", json.dumps(for_json(item)), sep="\n ", end="")
    print(f'],\n "findings": {json.dumps([finding.to_json() for finding in findings()])}}}')


def write_page(file: Path, page: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as problem:
        message = f"{file} cannot be written: {problem.strerror}. Give --html another path."
        raise RlrunError(error("unwritable-page", message)) from problem


def colored(word: str, stream: TextIO) -> str:
    """Colour a level or a state, if the stream shows colours."""
    color = _COLORS.get(word.strip())
    return f"\033[{color}m{word}\033[0m" if color and stream.isatty() and not os.environ.get("NO_COLOR") else word


def wrapped(text: str, stream: TextIO, indent: str = "", hanging: str = "") -> str:
    """Wrap text that will follow `indent`. Off a terminal it stays on one line, for grep."""
    if not stream.isatty():
        return text
    room, rest = width() - len(indent), indent + hanging
    return textwrap.fill(text, room, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False)


def print_findings(findings: Iterable[Finding], stream: TextIO, *, indent: str = "") -> None:
    for finding in findings:
        text = wrapped(f"{finding.level:9}{finding.code}  {finding.message}", stream, indent, hanging=_INDENT)
        print(indent + colored(finding.level, stream) + text.removeprefix(finding.level), file=stream)


def print_table(rows: Sequence[Sequence[str]], stream: TextIO, *, indent: str = "") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [colored(cell, stream) + " " * (size - len(cell)) for cell, size in zip(row, widths, strict=True)]
        print(indent + "  ".join(padded).rstrip(), file=stream)


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def short_path(path: Path) -> str:
    """Quote a path for the shell, relative to the working folder if it is inside it."""
    return shlex.quote(relative_path(path))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def fraction(step: int, steps: int) -> str:
    """Format progress as STEP/STEPS, or as STEP if the total is 0 because only the framework knows it."""
    return f"{step}/{steps}" if steps else str(step)
