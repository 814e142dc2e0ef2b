"""The rows of a data file, one at a time, each with its place in the file."""

from __future__ import annotations

import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rlrun.findings import count

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]
IsHeader = Callable[[Iterable[str]], bool]

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_PARQUET_BATCH = 512
_SPACE = re.compile(r"\s*")


class BadDataError(Exception):
    """A fault in a data file. `problem` completes a sentence whose subject is the file, or the place in it."""

    def __init__(self, place: str | None, problem: str) -> None:
        super().__init__(f", {place}, {problem}" if place else f" {problem}")


def read_rows(path: Path, is_header: IsHeader) -> Rows:
    """Yield each row with its place in the file. `is_header` tells a table's header from a title above it."""
    suffix = _suffix(path)
    with _reading():
        if suffix in (".parquet", ".pq"):
            yield from _parquet(path)
        elif is_table(path):
            yield from _table(_lines(path), is_header)
        elif suffix in (".jsonl", ".ndjson", ".json"):
            yield from _json(_lines(path), is_one_a_line=suffix != ".json")
        else:
            raise BadDataError(None, "is not a .jsonl, .json, .csv, .tsv or .parquet file. Save it as one of those")


def read_json_lines(path: Path) -> Rows:
    """Yield the rows of a file that must have one on each line, as for a framework that reads it itself."""
    with _reading():
        yield from _objects(_json_lines(_lines(path)))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as problem:
        raise BadDataError(None, f"cannot be read: {getattr(problem, 'strerror', None) or problem}") from problem


def is_table(path: Path) -> bool:
    return _suffix(path) in (".csv", ".tsv")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _lines(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if not (line.isascii() or is_unicode(line)):
                raise BadDataError(f"line {number}", "is not UTF-8. Save the file as UTF-8")
            if "\0" in line:
                raise BadDataError(f"line {number}", "has a NUL character. Remove it, or save the file as UTF-8")
            yield line.removeprefix("\ufeff")  # Concatenated files have a byte order mark each.


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _json(lines: Iterator[str], *, is_one_a_line: bool) -> Rows:
    start: list[str] = []
    for line in lines:
        start.append(line)
        if line.strip():
            break
    first = start[-1].strip() if start else ""
    if is_one_a_line and first != "{" and not first.startswith("["):
        return _objects(_json_lines(chain(start, lines)))
    return _objects(_json_document("".join(chain(start, _in_blocks(lines)))))


def _objects(values: Iterable[tuple[int, Any]]) -> Rows:
    for number, value in values:
        if not isinstance(value, dict):
            raise BadDataError(f"line {number}", 'is not an object, such as {"prompt": "...", "answer": "..."}')
        yield f"line {number}", value


def _in_blocks(lines: Iterator[str]) -> Iterator[str]:
    """Join lines into blocks, since millions of short strings take several times the memory of their text."""
    return iter(lambda: "".join(islice(lines, 10_000)), "")


def _json_lines(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if not line.isspace() and line:
            try:
                yield number, json.loads(line.rstrip())  # An error at its end is then in its own columns.
            except (ValueError, RecursionError) as problem:
                raise _not_json(number, problem) from problem


def _json_document(text: str) -> Iterator[tuple[int, Any]]:
    """Parse a list, consecutive objects, or an object around one list. Items are parsed singly, to save memory."""
    decode, line, counted = json.JSONDecoder().raw_decode, 1, 0

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    def is_at_end(position: int) -> bool:
        return text.startswith("]", position) if in_list else position >= len(text)

    first = at = skip(0)
    in_list = text.startswith("[", at)
    if in_list:
        at = skip(at + 1)
    try:
        while not is_at_end(at):
            line, counted = line + text.count("\n", counted, at), at
            value, end = decode(text, at)
            at = skip(end)
            is_whole_file = counted == first and at == len(text)
            if is_whole_file and (inner := _only_list(value)):
                yield from ((line, item) for item in inner)
                return
            yield line, value
            if in_list and text.startswith(",", at):
                at = skip(at + 1)
            elif in_list and not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if in_list and skip(at + 1) < len(text):
            raise json.JSONDecodeError("Extra data", text, skip(at + 1))
    except (ValueError, RecursionError) as problem:
        raise _not_json(getattr(problem, "lineno", line), problem) from problem


def _only_list(value: Any) -> list[Any] | None:
    """Return the rows of `{"data": [...]}`, or None. A list of messages is a row's prompt instead."""
    parts = value.values() if isinstance(value, dict) else ()
    lists = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
    return lists[0] if len(lists) == 1 and "role" not in lists[0][0] else None


def _not_json(line: int, problem: Exception) -> BadDataError:
    why = f"{problem.msg}: column {problem.colno}" if isinstance(problem, json.JSONDecodeError) else problem
    return BadDataError(f"line {line}", f"is not JSON ({why}). Fix or remove it")


def _table(lines: Iterator[str], is_header: IsHeader) -> Rows:
    csv.field_size_limit(2**31 - 1)
    start = list(islice(lines, _LINES_ABOVE_HEADER))
    if not any(line.strip() for line in start):
        return
    above, delimiter = _find_header(start, is_header)
    # Only a header can tell whether a space after the delimiter is the file's style, or a part of the text.
    is_spaced = f"{delimiter} " in start[above]
    reader = csv.reader(chain(start[above:], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    place = f"line {above + 1}"
    try:
        header = next(reader)
        named = {name.strip(): column for column, name in enumerate(header) if name.strip()}
        if len(named) < sum(1 for name in header if name.strip()):
            raise BadDataError(place, "names a column twice. Rename one")
        width = max(named.values(), default=0) + 1
        place = f"line {above + reader.line_num + 1}"
        for cells in reader:
            if cells != header and any(map(str.strip, cells)):
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    fix = f"Put a cell that holds {delimiter!r} or a line break in double quotes"
                    raise BadDataError(place, f"has {count(len(cells), 'cell')}, but the header has {width}. {fix}")
                yield place, {name: cells[column] for name, column in named.items()}
            place = f"line {above + reader.line_num + 1}"
    except csv.Error as problem:
        raise BadDataError(place, f'is not CSV ({problem}). Close each quote, and write one in a cell as ""') from None


def _find_header(start: list[str], is_header: IsHeader) -> tuple[int, str]:
    """Return the header's line and delimiter, or else the likeliest, so that an error can list the columns."""
    splits = [
        (number, delimiter, [cell for cell in cells if cell.strip()])
        for number, line in enumerate(start)
        for delimiter in _DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    number, delimiter, _ = max(splits, key=lambda split: (is_header(split[2]), min(2, len(split[2]))))
    return number, delimiter


def _parquet(path: Path) -> Rows:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            batches = (batch.to_pylist() for batch in file.iter_batches(_PARQUET_BATCH, use_threads=False))
            for number, row in enumerate(chain.from_iterable(batches), 1):
                yield f"row {number}", row
    except (pyarrow.ArrowException, UnicodeDecodeError) as problem:
        raise BadDataError(None, f"is not a whole Parquet file ({problem}). Write or copy it again") from problem
