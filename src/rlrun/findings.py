"""What rlrun has to say about a run, and the one exception that carries it."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Level = Literal["error", "needs", "warning", "note"]
LEVELS: tuple[Level, ...] = ("error", "needs", "warning", "note")
_NO_EFFECT_CODES = ("no-effect", "clamp-has-no-effect", "ignored-key")


@dataclass(frozen=True)
class Finding:
    """A message that gives the values, the rule and a fix, under a stable code."""

    level: Level
    code: str
    keys: tuple[str, ...]
    message: str
    fix: tuple[str, ...] = ()
    """The overrides that the message proposes, one argument each. Empty if it takes more than overrides."""
    is_difference: bool = False
    """Whether it says that a setting means something else on this backend."""

    @property
    def is_no_effect(self) -> bool:
        """Whether it says that its first key does nothing in this run."""
        return self.code in _NO_EFFECT_CODES

    def to_json(self) -> dict[str, Any]:
        return {
            "level": self.level,
            "code": self.code,
            "keys": list(self.keys),
            "message": self.message,
            "fix": list(self.fix),
        }


def finding(level: Level, code: str, message: str, *keys: str, fix: Iterable[str] = (), otherwise: str = "") -> Finding:
    """Build a finding whose message ends with its fix: "Use FIX, or OTHERWISE."."""
    fix = tuple(fix)
    advice = ", or ".join(filter(None, [shell_words(fix), otherwise]))
    if advice:
        message = f"{message} Use {advice}."
    return Finding(level, code, keys, message, fix)


def error(code: str, message: str, *keys: str, fix: Iterable[str] = (), otherwise: str = "") -> Finding:
    """Report that the run cannot work, or would silently do something else."""
    return finding("error", code, message, *keys, fix=fix, otherwise=otherwise)


def needs(code: str, message: str, *keys: str, fix: Iterable[str] = (), otherwise: str = "") -> Finding:
    """Report that something is missing from this machine or from the site file."""
    return finding("needs", code, message, *keys, fix=fix, otherwise=otherwise)


def warning(code: str, message: str, *keys: str, fix: Iterable[str] = (), otherwise: str = "") -> Finding:
    """Report what is probably not meant."""
    return finding("warning", code, message, *keys, fix=fix, otherwise=otherwise)


def note(code: str, message: str, *keys: str, fix: Iterable[str] = (), otherwise: str = "") -> Finding:
    """Report what is worth knowing."""
    return finding("note", code, message, *keys, fix=fix, otherwise=otherwise)


def difference(code: str, message: str, *keys: str) -> Finding:
    """Report, as a note, that a setting means something else here. `rlrun diff` and reports repeat these."""
    return Finding("note", code, keys, message, is_difference=True)


def shell_words(words: Iterable[str]) -> str:
    """Quote overrides so that they can be pasted into bash or zsh."""
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    # Hydra's own single quotes read better inside double ones than as shlex escapes them.
    if "'" in word and not re.search(r'["$`\\!]', word):
        return f'"{word}"'
    return shlex.quote(word)


def by_severity(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """The distinct findings, worst first."""
    return tuple(sorted(dict.fromkeys(findings), key=lambda one: LEVELS.index(one.level)))


class RlrunError(Exception):
    """The root of every failure that is the user's to fix. It is shown without a traceback."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(one.message for one in findings))
        self.findings = findings


def call_once(results: dict[Hashable, Any], function: Callable[..., T], *arguments: Hashable) -> T:
    """Cache a call in `results`. Unlike `functools.cache`, remember an `RlrunError` too."""
    call = (function, *arguments)
    if call not in results:
        try:
            results[call] = function(*arguments)
        except RlrunError as problem:
            results[call] = problem
    result: T | RlrunError = results[call]
    if isinstance(result, RlrunError):
        raise RlrunError(*result.findings)
    return result


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence, with its leading space, that offers the nearest choice; empty if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.7)
    return f" Did you mean {prefix}{by_folded[nearest[0]]}?" if nearest else ""


def count(number: int, noun: str) -> str:
    """`count(1, "node")` is "1 node", and `count(2, "node")` is "2 nodes"."""
    plural = "es" if noun.endswith(("s", "tch")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def relative_path(path: Path) -> str:
    """Write a path relative to the working folder, if it is inside it."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def is_placeholder(value: object) -> bool:
    """Tell whether a value is built from a `site.*` key that nothing has filled in. That has a finding of its own."""
    return isinstance(value, str) and "<site." in value
