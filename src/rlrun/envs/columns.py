"""From a row, however its columns are named, to a problem."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rlrun.envs.data import Message, Problem
from rlrun.envs.files import BadDataError, Row, Rows
from rlrun.findings import did_you_mean

ALIASES = {
    "prompt": (("prompt",), ("messages", "question", "problem", "query", "instruction", "input"), ("text",)),
    "answer": (
        ("reward_model.ground_truth", "reward_spec.ground_truth"),  # verl's and SkyRL's.
        ("answer",),
        ("ground_truth", "final_answer", "expected_answer", "label", "target", "gold", "reference", "expected"),
        ("solution", "output"),
    ),
}
"""The first tier that a file has is used. Two columns of one tier would be a guess."""
_ROLES = ("system", "user", "assistant", "tool", "developer")
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_ABSENT = object()


@dataclass(frozen=True)
class Columns:
    """The prompt and answer columns that the user named. None finds one by its aliases."""

    prompt: str | None = None
    answer: str | None = None

    def is_header(self, cells: Iterable[str]) -> bool:
        row = _in_lower_case(dict.fromkeys(cells, ""))
        return all(self._candidates(kind, row) for kind in ALIASES)

    def problems(self, rows: Rows, *, are_cells: bool) -> Iterator[tuple[str, Problem]]:
        """Yield each row's place and problem. The first row decides which columns are read."""
        prompt_column = answer_column = ""
        for place, given in rows:
            row = _in_lower_case(given)
            if not prompt_column:
                prompt_column, answer_column = (self._choose(kind, row, place) for kind in ALIASES)
            prompt = _prompt(_required(row, prompt_column, place), place)
            answer = _answer(_required(row, answer_column, place))
            answer = _from_cell(answer) if are_cells else answer
            if answer_column in row:
                row[answer_column] = answer
            if isinstance(prompt, str):
                yield place, Problem((Message("user", prompt),), answer, row, is_text=True)
            else:
                yield place, Problem(prompt, answer, row)

    def _candidates(self, kind: str, row: Row) -> list[str]:
        named = getattr(self, kind)
        normalised = {re.sub(r"[ -]", "_", column): column for column in row} if named is None else {}
        tiers = ALIASES[kind] if named is None else ([named.strip()], [named.strip().lower()])
        for tier in tiers:
            columns = (normalised.get(name, name) for name in tier)
            if found := [column for column in columns if _value(row, column) is not _ABSENT]:
                return found
        return []

    def _choose(self, kind: str, row: Row, place: str) -> str:
        found, key, named = self._candidates(kind, row), f"env.{kind}_column", getattr(self, kind)
        if not found:
            fix = did_you_mean(named or kind, row, f"{key}=") or f" Name one with {key}=NAME."
            raise BadDataError(place, f"has no column {named or kind}; it has {', '.join(row) or 'none'}.{fix}")
        if len({str(_value(row, column)) for column in found}) > 1:
            raise BadDataError(place, f"has {' and '.join(found)}. Say which is the {kind}, as in {key}={found[0]}")
        return found[0]


def _in_lower_case(row: Row) -> Row:
    """Lower-case and sort a row's columns, so that neither case nor order changes a run's id."""
    return {lower: row[name] for lower, name in _lower_case_names(tuple(row))}


@lru_cache(maxsize=256)
def _lower_case_names(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Pair each lower-cased name with its original, sorted. Names that differ only in case keep it."""
    lower = [name.strip().lower() for name in names]
    return sorted((low if lower.count(low) == 1 else name, name) for low, name in zip(lower, names, strict=True))


def _value(row: Row, column: str) -> Any:
    if column in row:
        return row[column]
    value: Any = row
    for name in column.split("."):
        if not isinstance(value, dict):
            return _ABSENT
        value = value.get(name, next((value[key] for key in value if key.lower() == name), _ABSENT))
    return value


def _required(row: Row, column: str, place: str) -> Any:
    value = _value(row, column)
    if value is _ABSENT:
        raise BadDataError(place, f"has no {column}, which the rows before it have. Add it, or remove the row")
    if value is None or (isinstance(value, str) and not value.strip()) or (type(value) is float and math.isnan(value)):
        raise BadDataError(place, f"has an empty {column}. Fill it in, or remove the row")
    return value


def _answer(value: Any) -> Any:
    """Convert a single answer to text, whichever type the format gave it: 42, 42.0 and "42" all become "42"."""
    if isinstance(value, str | list | dict):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return str(int(value))
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _from_cell(text: str) -> str:
    """Strip the outer spaces that a spreadsheet hides, and pandas' `.0`. Either would fail every comparison."""
    return re.sub(r"^(-?[1-9][0-9]*|0)\.0$", r"\1", text.strip())


def _prompt(value: Any, place: str) -> str | tuple[Message, ...]:
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value):
        value = _parsed_chat(value, place)
    if not isinstance(value, list | dict):
        return str(_answer(value))
    messages = tuple(_message(item, place) for item in (value if isinstance(value, list) else [value]))
    if not messages or messages[-1].role == "assistant":
        raise BadDataError(place, "has a chat that leaves the model nothing to answer. End it with the user's turn")
    return messages


def _parsed_chat(text: str, place: str) -> Any:
    """Parse a chat from a table's cell, which holds it as JSON or as pandas prints it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError):
            continue
    raise BadDataError(place, "has a prompt that starts as a list of messages, but is not JSON. Fix or remove it")


def _message(item: Any, place: str) -> Message:
    parts = {name: part for name, part in item.items() if part is not None} if isinstance(item, dict) else {}
    role, content = str(parts.get("role")).lower(), parts.get("content")
    if isinstance(content, list) and all(isinstance(one, dict) and isinstance(one.get("text"), str) for one in content):
        content = "".join(one["text"] for one in content)
    if len(parts) != 2 or role not in _ROLES or not isinstance(content, str):
        rule = f'Each is {{"role": ROLE, "content": TEXT}}, and the roles are {", ".join(_ROLES)}'
        raise BadDataError(place, f"has a prompt with the message {str(item)[:80]}. {rule}")
    return Message(role, content)
