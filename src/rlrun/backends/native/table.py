"""The keys of one version of a framework, and the values that each takes.

A table's file has a key to a line, with tabs between its name, its type, its default as JSON, its choices, and the
reference that stands in place of a default. The last columns may be left out. An inspector reports an install's keys in
the same columns.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

from rlrun.config.types import NativeValue

Entries = Mapping[str, Sequence[Any]]
"""Each key's type, default, choices and reference, by its name. `SECTION.*` stands for a section that takes any name.

A type is `bool`, `int`, `float`, `str`, `json`, `dict`, `any`, `list` or `list[TYPE]`, or several joined by `|`.
`+TYPE` marks a key that Hydra's config lacks until it is given, and `closed` a section that refuses other names.
A `group` is one of Hydra's config groups. `@NAME`, of the type `feature`, is something that the framework's code does,
and no key.
"""

_NO_KEYS = ("closed", "feature")
_SCALARS: Mapping[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "float": (int, float), "str": (str,)}
_TYPE_NAMES = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "json": "JSON",
    "dict": "keys below it",
}


class Key(NamedTuple):
    """What one native key takes."""

    types: tuple[str, ...] = ("any",)
    default: NativeValue | None = None
    choices: tuple[str, ...] = ()
    bounds: tuple[float, float] = (-math.inf, math.inf)
    may_be_empty: bool = True

    def objection(self, value: NativeValue) -> str | None:
        """Say what the key takes, if that is not `value`."""
        if not any(_is_of(kind, value) for kind in self.types):
            return " or ".join(_TYPE_NAMES.get(kind, "a list") for kind in self.types)
        items = value if isinstance(value, list) else [value]
        has_other_item = any(str(item) not in self.choices for item in items)
        if self.choices and (has_other_item or not (items or self.may_be_empty)):
            return f"one of {', '.join(self.choices)}"
        low, high = self.bounds
        if all(low <= item <= high for item in items if isinstance(item, int | float)):
            return None
        if high == math.inf:
            return f"{low:g} or more"
        return f"{low:g}" if low == high else f"{low:g} to {high:g}"


@dataclass(frozen=True, eq=False)
class KeyTable:
    """The keys of a release, or of the user's own install."""

    title: str
    entries: Entries
    is_installed: bool = False
    undeclared: str = ""
    """A pattern of keys that the framework reads though it declares none. Its group `parent` must be a section."""

    @cached_property
    def names(self) -> list[str]:
        """The keys that take a value."""
        return [name for name, (kind, *_) in self.entries.items() if kind not in _NO_KEYS and not name.endswith(".*")]

    @property
    def defaults(self) -> dict[str, NativeValue | None]:
        return {name: self.default(name) for name in self.names}

    @cached_property
    def non_null_defaults(self) -> Mapping[str, NativeValue]:
        names = (name for name in self.entries if not name.endswith(".*"))
        return {name: value for name in names if (value := self.default(name)) is not None}

    @cached_property
    def references(self) -> dict[str, str]:
        """The defaults that follow other keys, as OmegaConf writes them."""
        return {name: entry[3] for name, entry in self.entries.items() if len(entry) > 3 and entry[3]}

    def default(self, name: str) -> NativeValue | None:
        entry = self.entries.get(name, ())
        return entry[1] if len(entry) > 1 else None

    def choices(self, name: str) -> Sequence[str]:
        entry = self.entries.get(name, ())
        return tuple(entry[2]) if len(entry) > 2 else ()

    def has(self, name: str) -> bool:
        """Tell whether the framework is known to take a key, or to have a feature. Only such a key is written."""
        return name in self.entries or any(f"{section}.*" in self.entries for section in _sections(name))

    def find(self, name: str) -> Key | None:
        """Return what a key takes, or None if the framework has no such key."""
        if name in self.entries:
            return None if self.entries[name][0] in _NO_KEYS else _key(*self.entries[name])
        if self.has(name):
            return Key()
        match = re.fullmatch(self.undeclared, name)
        if match is None or self._is_in_closed_section(name):
            return None
        parent = match.groupdict().get("parent")
        return Key() if parent is None or self.is_section(parent) else None

    def is_in_config(self, name: str) -> bool:
        """Tell whether Hydra takes an override of this key without a `+`."""
        return name in self.entries and not self.entries[name][0].startswith("+")

    def is_section(self, name: str) -> bool:
        return name in self._all_sections

    def refuses(self, name: str) -> bool:
        """Tell whether Hydra, or a dataclass, fails on this unknown key. In other sections it is ignored."""
        return self.is_section(name) or self._is_in_closed_section(name)

    def _is_in_closed_section(self, name: str) -> bool:
        innermost = next((one for one in _sections(name) if one in self.entries or self.is_section(one)), None)
        return innermost in self.entries and self.entries[str(innermost)][0] != "group"

    @cached_property
    def _all_sections(self) -> set[str]:
        return {section for name in self.entries for section in _sections(name)}


def parse_entries(text: str) -> Entries:
    """Read a table's file."""
    entries = {}
    for line in text.splitlines():
        if not line.startswith("#"):
            name, kind, default, choices, reference, *_ = [*line.split("\t"), "", "", "", ""]
            entries[name] = [kind or "any", json.loads(default) if default else None, choices.split(), reference]
    return entries


def format_entries(entries: Entries) -> str:
    """Write a table's file."""
    lines = []
    for name, entry in sorted(entries.items()):
        key = _key(*entry)
        default = "" if key.default is None else json.dumps(key.default)
        lines.append("\t".join([name, entry[0], default, " ".join(key.choices), *entry[3:]]).rstrip("\t"))
    return "".join(f"{line}\n" for line in lines)


def _key(kind: str, default: NativeValue | None = None, choices: Sequence[str] = (), *_: str) -> Key:
    return Key(tuple(kind.removeprefix("+").split("|")), default, tuple(choices))


@cache
def _sections(name: str) -> list[str]:
    """List the sections that hold a key, innermost first."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) - 1, 0, -1)]


def _is_of(kind: str, value: NativeValue) -> bool:
    if kind in _SCALARS:
        return type(value) in _SCALARS[kind]
    if kind.startswith("list"):
        return isinstance(value, list) and all(_is_of(kind[5:-1] or "any", item) for item in value)
    if kind == "json":
        return isinstance(value, str) and _is_json(value)
    return kind in ("any", "group")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
