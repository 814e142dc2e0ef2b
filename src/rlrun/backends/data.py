"""Checks a data file in a framework's own layout. The framework would find its faults only after taking the GPUs."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rlrun.envs.files import BadDataError, Row, read_rows
from rlrun.findings import Finding, Level, RlrunError, count, finding, needs

ROWS_READ = 2000


@dataclass(frozen=True)
class ChatRows:
    """A need: at least `least` rows, each with a list of messages."""

    title: str
    key: str
    path: str
    least: int
    prompt_column: str = "prompt"

    def check(self, *, use_network: bool) -> Finding | None:
        try:
            rows = list(islice(read_rows(Path(self.path), lambda _: True), max(self.least, ROWS_READ)))
        except (BadDataError, RlrunError, ImportError):
            return None  # The framework's reader is another, and rlrun's may lack pyarrow.
        if fault := next(filter(None, (self.fault(place, row) for place, row in rows)), None):
            return fault
        if not rows:
            return needs("data-format", f"{self.key} is {self.path}, which has no rows.", self.key)
        if len(rows) < self.least:
            return too_few_prompts("error", self.key, self.path, len(rows), self.least)
        return None

    def fault(self, place: str, row: Row) -> Finding | None:
        if isinstance(row.get(self.prompt_column), list):
            return None
        message = (
            f"{self.key} is {self.path}, whose {place} has no list of messages as `{self.prompt_column}`, which "
            f"{self.title}'s layout needs. With env.reward set, rlrun converts plain questions and answers."
        )
        return needs("data-format", message, self.key, fix=["env.reward=math"])


def too_few_prompts(level: Level, key: str, path: str, rows: int, wanted: int) -> Finding:
    message, step = f"A step takes {count(wanted, 'prompt')}, but {path} has {rows:,}.", "algorithm.prompts_per_step"
    return finding(level, "too-few-prompts", message, step, key, fix=[f"{step}={rows}"])
