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

ARROW_SUFFIXES = (".parquet", ".pq", ".arrow")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
SUFFIXES = (".jsonl", ".ndjson", ".json", *_TABLE_SUFFIXES, *ARROW_SUFFIXES)

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_PARQUET_BATCH = 512
_SPACE = re.compile(r"\s*")


class BadDataError(Exception):
    """A fault in a data file. `problem` completes a sentence whose subject is the file, or the place in it."""

    def __init__(self, place: str | None, problem: str) -> None:
        super().__init__(f", {place}, {problem}" if place else f" {problem}")


def read_rows(path: Path, is_header: IsHeader, encoding: str = "utf-8") -> Rows:
    """Yield each row with its place in the file. `is_header` tells a table's header from a title above it."""
    suffix = suffix_of(path)
    with _reading():
        if suffix in ARROW_SUFFIXES:
            yield from _arrow(path)
        elif is_table(path):
            yield from _table(lambda: _lines(path, encoding), is_header)
        elif suffix in SUFFIXES:
            yield from _json(_lines(path, encoding), is_one_a_line=suffix != ".json")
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
    return suffix_of(path) in _TABLE_SUFFIXES


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    opener, number = gzip.open if path.suffix.lower() == ".gz" else open, 0
    problem = f"is not {encoding.upper()} text. Save the file as UTF-8, or name its encoding, such as"
    western = f"{problem} env.encoding=cp1252 for Excel's CSV in western Europe and the Americas"
    try:
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise BadDataError(f"line {number}", f"{problem} env.encoding=utf-16, or remove its NUL character")
                if not (line.isascii() or is_unicode(line)):
                    raise BadDataError(f"line {number}", western)
                yield line.removeprefix("\ufeff")  # Concatenated files have a byte order mark each.
    except UnicodeError as failure:
        raise BadDataError(f"line {number + 1}", western) from failure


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
            if is_whole_file and (inner := _rows_in(value)):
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


def _rows_in(value: Any) -> list[Any] | None:
    """Return the rows of `{"data": [...]}` or of a data frame, or None if the object is itself a row."""
    parts = list(value.values()) if isinstance(value, dict) else []
    lists = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
    if len(lists) == 1 and lists[0][0].keys().isdisjoint(["role", "from"]):  # Messages are a row's prompt.
        return lists[0]
    if not parts:
        return None
    # pandas' `to_json` by default, and with orient="index" or "split"; then `Dataset.to_dict`.
    if all(isinstance(part, dict) and not part.keys().isdisjoint(parts[0]) for part in parts):
        if all(map(str.isdecimal, value)):
            return parts
        indices = dict.fromkeys(chain.from_iterable(parts))
        return [{name: column.get(index) for name, column in value.items()} for index in indices]
    if all(isinstance(part, list) for part in parts):
        if value.keys() - {"index"} == {"columns", "data"} and all(isinstance(row, list) for row in value["data"]):
            return [dict(zip(map(str, value["columns"]), row, strict=False)) for row in value["data"]]
        if not lists and len(set(map(len, parts))) == 1:
            return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return None


def _not_json(line: int, problem: Exception) -> BadDataError:
    why = f"{problem.msg}: column {problem.colno}" if isinstance(problem, json.JSONDecodeError) else problem
    return BadDataError(f"line {line}", f"is not JSON ({why}). Fix or remove it")


def _table(open_lines: Callable[[], Iterator[str]], is_header: IsHeader) -> Rows:
    csv.field_size_limit(2**31 - 1)
    lines = open_lines()
    start = list(islice(lines, _LINES_ABOVE_HEADER))
    if not any(line.strip() for line in start):
        return
    above, delimiter = _find_header(start, is_header)
    # Only a header can tell whether a space after the delimiter is the file's style, or a part of the text.
    is_spaced = f"{delimiter} " in start[above]
    is_plain = delimiter == "\t" and _has_plain_quotes(islice(open_lines(), above, None), above)
    dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL}
    reader = csv.reader(chain(start[above:], lines), skipinitialspace=is_spaced, strict=True, **dialect)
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


def _has_plain_quotes(lines: Iterable[str], above: int) -> bool:
    """Tell whether a TSV's quotes are text. Spreadsheets and pandas quote cells as in CSV, but scripts do not."""
    taken: list[str] = []

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader, tabs, merged = csv.reader(take(), delimiter="\t", strict=True), None, None
    try:
        for _ in reader:
            tabs = tabs or taken[0].count("\t")
            if len(taken) > 1 and all(line.count("\t") == tabs for line in taken if line.strip()):
                merged = merged or (above + reader.line_num - len(taken) + 1, above + reader.line_num)
            taken.clear()
    except csv.Error:
        return True
    if merged:
        problem = f"opens a quote that line {merged[1]} closes, though each of those lines is a whole row"
        fix = 'If the quotes are text, write such a cell as "2"" nails". If it is one cell, save the file as CSV'
        raise BadDataError(f"line {merged[0]}", f"{problem}. {fix}")
    return False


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


def _arrow(path: Path) -> Rows:
    import pyarrow
    from pyarrow import parquet

    is_stream = suffix_of(path) == ".arrow"  # As `datasets` writes them.
    try:
        with path.open("rb") as file:
            if is_stream:
                batches = pyarrow.ipc.open_stream(file)
            else:
                shard = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
                batches = shard.iter_batches(_PARQUET_BATCH, use_threads=False)
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield f"row {number}", row
    except (pyarrow.ArrowException, UnicodeDecodeError) as problem:
        kind = "Arrow" if is_stream else "Parquet"
        raise BadDataError(None, f"is not a whole {kind} file ({problem}). Write or copy it again") from problem
