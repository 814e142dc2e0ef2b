"""The keys of one SkyRL, with the kinds of value that each takes and its default."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from rlrun.config.types import NativeValue
from rlrun.probe.installs import Installed

# Where SkyRL reads more, or less, than its declaration or its default shows. By the key's last part.
_TRUE_KINDS = {
    "target_modules": "str|list[str]",
    "exclude_modules": "str|list[str]",
    "reshard_after_forward": "bool|int",
    "stop": "list[str]",
    "logprobs": "int",
    "name_or_path": "str",
}
_TYPES: Mapping[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "float": (int, float), "str": (str,)}


class Key(NamedTuple):
    kinds: tuple[str, ...]
    """Each is `bool`, `int`, `float`, `str`, `any`, or `list[...]` of one of those."""
    default: NativeValue | None

    def takes(self, value: NativeValue) -> bool:
        return any(_is_of(kind, value) for kind in self.kinds)


@dataclass(frozen=True)
class KeyTable:
    title: str
    keys: Mapping[str, Key]
    """`SECTION.*` stands for a section that takes any name."""
    is_installed: bool = False

    def find(self, name: str) -> Key | None:
        sections = (f"{name[: dot.start()]}.*" for dot in re.finditer(r"\.", name))
        return next((self.keys[key] for key in (name, *sections) if key in self.keys), None)


@cache
def table_for(version: str, installed: Installed | None = None) -> KeyTable:
    """The user's own if `rlrun doctor` has read it, and else the packaged one."""
    if installed and version in installed.tables:
        keys = {name: _key(name, *entry) for name, entry in installed.tables[version].items()}
        return KeyTable(f"Your SkyRL {installed.version or version}", keys, is_installed=True)
    lines = (files(__package__) / "known_keys" / f"{version}.txt").read_text().splitlines()
    rows = (line.split(" ", 2) for line in lines)
    return KeyTable(f"SkyRL {version}", {name: _key(name, kinds, json.loads(text)) for name, kinds, text in rows})


def _key(name: str, kinds: str, default: NativeValue | None) -> Key:
    return Key(tuple(_TRUE_KINDS.get(name.rpartition(".")[2], kinds).split("|")), default)


def _is_of(kind: str, value: NativeValue) -> bool:
    if kind.startswith("list["):
        return isinstance(value, list) and all(_is_of(kind[5:-1], item) for item in value)
    return kind not in _TYPES or type(value) in _TYPES[kind]
