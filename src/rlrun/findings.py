"""What rlrun has to say about a run, and the one exception that carries it."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

Level = Literal["error", "needs", "warning", "note"]
LEVELS: tuple[Level, ...] = ("error", "needs", "warning", "note")


@dataclass(frozen=True)
class Finding:
    """A message that gives the values, the rule and a fix, under a stable code."""

    level: Level
    code: str
    keys: tuple[str, ...]
    message: str

    def to_json(self) -> dict[str, Any]:
        return {"level": self.level, "code": self.code, "keys": list(self.keys), "message": self.message}


def error(code: str, message: str, *keys: str) -> Finding:
    """The run cannot work, or would silently do something else."""
    return Finding("error", code, keys, message)


def needs(code: str, message: str, *keys: str) -> Finding:
    """Something is missing from this machine or from the site file."""
    return Finding("needs", code, keys, message)


def warning(code: str, message: str, *keys: str) -> Finding:
    """Probably not what was meant."""
    return Finding("warning", code, keys, message)


def note(code: str, message: str, *keys: str) -> Finding:
    """A difference or a correction worth knowing."""
    return Finding("note", code, keys, message)


def by_severity(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """The distinct findings, worst first."""
    return tuple(sorted(dict.fromkeys(findings), key=lambda finding: LEVELS.index(finding.level)))


class RlrunError(Exception):
    """The root of every failure that is the user's to fix. It is shown without a traceback."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(finding.message for finding in findings))
        self.findings = findings


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence, with its leading space, that offers the nearest choice; empty if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.7)
    return f" Did you mean {prefix}{by_folded[nearest[0]]}?" if nearest else ""


def count(number: int, noun: str) -> str:
    """`count(1, "node")` is "1 node", and `count(2, "node")` is "2 nodes"."""
    plural = "es" if noun.endswith(("s", "tch")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"
