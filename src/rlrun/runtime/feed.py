"""Where a framework reports its numbers, and how to read them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlrun.runtime.metrics import Row, from_json, mean

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_NUMBER = re.compile(r"(?:[\w.]+\()?([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf))(?![\w.])", re.IGNORECASE)
"""Also inside `np.float32(...)` and `tensor(...)`."""
_PUNCTUATION = " \t'\"{}"


@dataclass(frozen=True)
class Feed:
    """One stream of records. A record is a line with a step's number and some named values."""

    names: Mapping[str, str]
    """For each metric of `metrics.jsonl`, a pattern for the whole of the framework's name. Matches are averaged."""
    file: str | None = None
    """JSON Lines in the run folder: objects with `step`, and values beside it or in `data`. None reads the log."""
    line: str = ""
    """For the log: a pattern that is searched for in each line, with the groups `step` and `values`."""
    separator: str = ", "
    """What stands between the `name: value` pairs of `values`."""
    units_per_step: int = 1
    """How much the record's number grows in one rollout. The quotient is rounded up."""
    offset: int = 0
    """Added to the number first: 1 for a trainer that counts from 0."""
    summed: Sequence[str] = ()
    """The metrics whose matches in a record are added, not averaged."""
    ends_step: bool = False
    """Whether nothing more comes for a step after this feed's record. Otherwise its row waits for the next step."""

    def __post_init__(self) -> None:
        if self.file is None and not {"step", "values"} <= re.compile(self.line).groupindex.keys():
            raise ValueError(f"A Feed needs a `file`, or a `line` with the groups `step` and `values`: {self.line!r}")

    def read(self, line: bytes) -> tuple[int, Row] | None:
        """Return a line's rollout step and metrics, or None if the line is not a record."""
        try:
            found = _from_json(line) if self.file else self._from_text(line)
        except (ValueError, OverflowError, RecursionError):  # A log holds whatever the model wrote, too.
            return None
        if found is None:
            return None
        number, values = found
        row = {}
        for metric, pattern in self.names.items():
            if matches := [value for name, value in values.items() if re.fullmatch(pattern, name)]:
                row[metric] = sum(matches) if metric in self.summed else mean(matches)
        return -(-(number + self.offset) // self.units_per_step), row

    def _from_text(self, line: bytes) -> tuple[int, Row] | None:
        record = re.search(self.line, without_colour(line.decode(errors="replace")))
        if record is None:
            return None
        pairs = (pair.rpartition(":") for pair in record["values"].split(self.separator))
        numbers = {name.strip(_PUNCTUATION): _NUMBER.match(text.strip(_PUNCTUATION)) for name, _, text in pairs}
        return int(record["step"]), {name: float(number[1]) for name, number in numbers.items() if number}


def without_colour(text: str) -> str:
    """Strip ANSI colours. Ray colours the prefix of each worker's line, even in a file."""
    return _COLOUR.sub("", text)


def _from_json(line: bytes) -> tuple[int, Row] | None:
    record = json.loads(line)
    if not isinstance(record, dict) or type(record.get("step")) is not int:
        return None
    return record["step"], _numbers(record["data"] if isinstance(record.get("data"), dict) else record)


def _numbers(values: Mapping[str, Any]) -> Row:
    return {name: float(from_json(value)) for name, value in values.items() if type(from_json(value)) in (int, float)}
