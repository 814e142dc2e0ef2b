"""The unknown parts of values. Each is marked in its text by a number between two NULs, which bash cannot hold."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rlrun.backends.native.syntax import UNKNOWN
from rlrun.importer.shell.source import Place
from rlrun.runtime.secrets import masked, names_a_credential

Kind = Literal["unset", "inherited", "required", "computed", "secret"]
"""In order: an unset variable; an unset one that extends itself, as PATH does; one that the script requires; a
command's output, or a value derived from any unknown; and a secret's value."""


@dataclass(frozen=True)
class Unknown:
    """A part of a value that cannot be known without running the script."""

    name: str
    kind: Kind
    place: Place
    reason: str
    """A sentence without its subject, such as "is the output of nvidia-smi"."""
    is_list: bool = False
    """Whether it stands for whole arguments, however many."""

    @property
    def is_secret(self) -> bool:
        return self.kind == "secret" or names_a_credential(self.name)


class Unknowns:
    """The registry of an import's unknowns, which maps their marks back to them."""

    def __init__(self) -> None:
        self._numbers: dict[Unknown, int] = {}
        self._all: list[Unknown] = []
        self._by_variable: dict[tuple[str, Kind, bool], Unknown] = {}
        self.history: list[Unknown] = []
        """Each computed unknown, every time that it is computed."""

    def mark(self, unknown: Unknown) -> str:
        if unknown.kind != "computed":  # A variable is one value, wherever it is read.
            unknown = self._by_variable.setdefault((unknown.name, unknown.kind, unknown.is_list), unknown)
        else:
            self.history.append(unknown)
        if unknown not in self._numbers:
            self._numbers[unknown] = len(self._all)
            self._all.append(unknown)
        return f"\0{self._numbers[unknown]}\0"

    def within(self, text: str) -> list[Unknown]:
        return [self._all[int(number)] for number in UNKNOWN.findall(text)]

    def whole(self, text: str) -> Unknown | None:
        """Return the unknown that makes up all of a text, if there is one."""
        match = UNKNOWN.fullmatch(text)
        return self._all[int(match[1])] if match else None

    def replaced(self, text: str, by: Callable[[Unknown], str | None]) -> str:
        """Replace each unknown in a text with what `by` returns. Keep it if that is None."""

        def replacement(match: re.Match[str]) -> str:
            value = by(self._all[int(match[1])])
            return match[0] if value is None else value

        return UNKNOWN.sub(replacement, text) if "\0" in text else text

    def derived_from(self, text: str, place: Place) -> str:
        """Mark the result of an operation on a text that is partly unknown."""
        cause = self.within(text)[0]
        reason = cause.reason
        if not reason.startswith("follows"):
            reason = f"follows from {cause.name}, which {reason}"
        return self.mark(Unknown(f"from_{cause.name.removeprefix('from_')}", "computed", place, reason))

    def shown(self, text: str) -> str:
        return self.replaced(masked(text, "[secret]"), lambda unknown: f"${{{unknown.name}}}")
