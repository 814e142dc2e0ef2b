"""The text of `json.dumps(value, indent=1)`, sooner and in pieces: `indent` turns off the encoder written in C."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import cache
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any

_SCALARS = frozenset({str, int, float, bool, type(None)})
_WORDS = {None: "null", True: "true", False: "false"}


def indented(value: Any, margin: str = "\n") -> str:
    """`margin` begins each line but the first."""
    if isinstance(value, str):
        return _quoted(value)
    if type(value) is int:
        return str(value)
    if value is None or isinstance(value, bool):
        return _WORDS[value]
    if not (value and isinstance(value, (dict, list, tuple))):
        return _encoder("")(value)
    inner = f"{margin} "
    items = value.values() if isinstance(value, dict) else value
    if _SCALARS.issuperset(map(type, items)):
        lines = _encoder(inner)(value)[1:-1]
    elif isinstance(value, dict):
        lines = f",{inner}".join([f"{_key(key)}: {indented(item, inner)}" for key, item in value.items()])
    else:
        lines = f",{inner}".join([indented(item, inner) for item in value])
    return f"{{{inner}{lines}{margin}}}" if isinstance(value, dict) else f"[{inner}{lines}{margin}]"


def pieces(value: Any, margin: str = "\n") -> Iterator[str]:
    """An iterator among a dict's values stands for a list, and is never held whole."""
    inner, is_empty = f"{margin} ", True
    if isinstance(value, Iterator):
        for item in value:
            yield f"{'[' if is_empty else ','}{inner}{indented(item, inner)}"
            is_empty = False
        yield "[]" if is_empty else f"{margin}]"
    elif value and isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}{inner}{_key(key)}: "
            yield from pieces(item, inner)
        yield f"{margin}}}"
    else:
        yield indented(value, margin)


def _key(key: object) -> str:
    return _quoted(key if isinstance(key, str) else json.dumps(key))


@cache
def _encoder(margin: str) -> Callable[[Any], str]:
    """Where nothing is nested, a separator can do the indenting."""
    return json.JSONEncoder(separators=(f",{margin}", ": ")).encode
