"""Dotted keys: which exist, their marks, and conversion to and from nested data."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, reduce
from operator import or_
from typing import Any, get_args

from pydantic.fields import FieldInfo

from rlrun.config.schema import Run
from rlrun.config.schema.env import HeldOutSet, TrainingSet
from rlrun.config.types import Mark, Section
from rlrun.findings import did_you_mean

OPEN_SECTIONS = ("native", "backend.variables", "env.variables", "launcher.sbatch", "site", "from_env")
"""Below these, names are free."""


def section_of(field: FieldInfo) -> type[Section] | None:
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def _walk(section: type[Section], prefix: str, inherited: Mark) -> Iterator[tuple[str, FieldInfo, Mark]]:
    for name, field in section.model_fields.items():
        marks = reduce(or_, (item for item in field.metadata if isinstance(item, Mark)), inherited)
        yield prefix + name, field, marks
        if inner := section_of(field):
            yield from _walk(inner, f"{prefix}{name}.", marks)


@cache
def _leaves(root: type[Section]) -> list[tuple[str, FieldInfo, Mark]]:
    entries = _walk(root, "", Mark(0))
    return [(key, field, marks) for key, field, marks in entries if not section_of(field) and key not in OPEN_SECTIONS]


def marked(mark: Mark) -> tuple[str, ...]:
    """Return the keys that have all of `mark`, in the schema's order. Open sections are left out."""
    return tuple(key for key, _, marks in _leaves(Run) if mark in marks)


def unmarked(mark: Mark, root: type[Section] = Run) -> tuple[str, ...]:
    """Return the keys that lack `mark`, in the schema's order. Open sections are left out."""
    return tuple(key for key, _, marks in _leaves(root) if mark not in marks)


FIELDS = {key: field for key, field, _ in _leaves(Run)}
MARKS = {key: marks for key, _, marks in _walk(Run, "", Mark(0))}
"""The marks of each key and each section, inherited ones included."""
VOCABULARY = unmarked(Mark.NO_CELL)
"""The keys that every backend must account for, with a cell in its support table."""
SECTIONS = {key.rpartition(".")[0] for key in FIELDS} | set(OPEN_SECTIONS)
MAPPINGS = marked(Mark.MAPPING)
DATA = ("env.train_data", "env.eval_data")
AGENTS = ("env.interaction", "env.tools")
_SET_FIELDS = {"env.train_data": TrainingSet.model_fields, "env.eval_data": HeldOutSet.model_fields}
DEFAULTS = {key: field.default for key, field in FIELDS.items() if not field.is_required()}


def is_section(key: str) -> bool:
    return key in SECTIONS or re.fullmatch(r"native\.[^.]+", key) is not None


def is_known(key: str) -> bool:
    if mapping := mapping_of(key):
        name, _, field = key.removeprefix(f"{mapping}.").partition(".")
        return bool(re.fullmatch(r"\w[\w-]*", name, re.ASCII)) and field in ("", *_SET_FIELDS.get(mapping, ()))
    return key in FIELDS or (_open_section(key) is not None and not is_section(key))


@cache
def mapping_of(key: str) -> str | None:
    """Return the key whose mapping `key` is in: `env.train_data` for `env.train_data.math.weight`."""
    return next((mapping for mapping in MAPPINGS if key.startswith(f"{mapping}.")), None)


def like(key: str) -> str:
    """Return the key of `env` that a named set's key stands in for. Any other key is returned as it is."""
    if (mapping := mapping_of(key)) not in DATA:
        return key
    field = key.removeprefix(f"{mapping}.").partition(".")[2]
    return mapping if field in ("", "data") else f"env.{field}"


@cache
def takes_text(key: str) -> bool:
    if (key := like(key)) in DATA:
        return True
    if key not in FIELDS:
        return _open_section(key) in ("backend.variables", "env.variables", "launcher.sbatch", "site")
    kinds = [FIELDS[key].annotation, *get_args(FIELDS[key].annotation)]
    return any(kind is str or get_args(kind)[:1] == (str,) for kind in kinds)


def takes_whole_number(key: str) -> bool:
    if mapping_of(key) in DATA and key.endswith(".samples"):
        return True
    kinds = [FIELDS[key].annotation, *get_args(FIELDS[key].annotation)] if key in FIELDS else []
    return any(kind is int or get_args(kind)[:1] == (int,) for kind in kinds)


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    # An empty mapping under a misspelt name is kept, so that the name is reported.
    is_whole = key in FIELDS and key not in MAPPINGS
    if isinstance(value, Mapping) and not is_whole and (value or not key or is_section(key)):
        for name, inner in value.items():
            yield from flatten(inner, f"{key}.{name}" if key else str(name))
    elif isinstance(value, str | list) and key.rpartition(".")[0] in DATA:
        yield f"{key}.data", value  # A named set may be given as its source alone.
    else:
        yield key, value


@cache
def path(key: str) -> tuple[str, ...]:
    """Split a key into its levels. The last level of an open section keeps its dots."""
    return tuple(key.split(".") if key in FIELDS or mapping_of(key) else key.split(".", 2))


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in values.items():
        levels, node = path(key), tree
        for parent in levels[:-1]:
            node = node.setdefault(parent, {})
        node[levels[-1]] = value
    return tree


def holding(text: str, values: Mapping[str, Any]) -> list[str]:
    """Return the keys whose value contains `text`."""
    return [
        key
        for key, value in values.items()
        if (text in value if isinstance(value, str) else isinstance(value, list) and text in " ".join(map(str, value)))
    ]


def suggest_key(key: str, groups: Iterable[str] = ()) -> str:
    """Return a sentence that offers the nearest key, which may be the same name in another section."""
    section, _, name = key.rpartition(".")
    if mapping := mapping_of(key):
        fields = [field for field in _SET_FIELDS.get(mapping, ()) if field != name]
        listing = f" A set's keys are {', '.join(fields)}." if fields else ""
        return did_you_mean(name, fields, f"{section}.") or f" A name has letters, digits, `_` and `-`.{listing}"
    names = {known: known.rpartition(".")[2] for known in FIELDS}
    if same_name := [known for known in FIELDS if names[known] == name.replace("-", "_")]:
        return f" Did you mean {' or '.join(same_name[:3])}?"
    siblings = [names[known] for known in FIELDS if known == f"{section}.{names[known]}"]
    if siblings:
        listing = f" The keys of {section} are {', '.join(siblings)}."
        return did_you_mean(name, siblings, section + ".") or listing
    return did_you_mean(key, [*FIELDS, *groups]) or " `train --cfg job` shows every key."


def _open_section(key: str) -> str | None:
    return next((section for section in OPEN_SECTIONS if key.startswith(f"{section}.")), None)
