"""From a row, however its columns are named, to a problem."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from rlrun.envs import templates
from rlrun.envs.chats import is_chat, parse_cell, read_chat
from rlrun.envs.data import Message, Problem, as_text
from rlrun.envs.files import BadDataError, Row
from rlrun.findings import did_you_mean

ALIASES = {
    "prompt": (
        ("prompt",),
        ("messages", "question", "problem", "query", "instruction", "input"),
        ("conversations", "conversation"),
        ("text",),
    ),
    "answer": (
        ("reward_model.ground_truth", "reward_spec.ground_truth"),  # verl's and SkyRL's.
        ("answer",),
        ("ground_truth", "final_answer", "expected_answer", "label", "target", "gold", "reference", "expected"),
        ("solution", "output"),
    ),
}
"""The first tier that a file has is used. Two columns of one tier would be a guess."""
_NEVER_SHOWN = (*ALIASES["answer"][0], "answer", "ground_truth", "final_answer", "expected_answer", "gold", "solution")
_QUESTIONS = ("prompt", "question", "problem", "query", "messages")
_ALPACA = ["instruction", "input"]
_SYSTEM = ("system", "system_prompt", "system_message")
_OF_THE_PROMPT = re.compile(
    "|".join([*templates.CHOICES, *_SYSTEM, *_ALPACA])
    + r"|(context|passage|paragraph|article|document|table|sentence)s?|story|background|body|premise|hypothesis"
    + r"|starter_code|tools|functions|(option|choice)[ _-]?[a-j0-9]|sentence[12]"
)
_LETTERED = frozenset("abcd")
_MEDIA = re.compile(r"(image|video|audio)(s|_urls?|_paths?|_?[0-9])?|decoded_image")
_ABSENT = object()


class UnusedColumnsError(BadDataError):
    """Columns that look like a part of the prompt, which the model would not see."""

    def __init__(self, place: str, columns: Sequence[str], *, are_media: bool) -> None:
        why = "rlrun trains on text alone" if are_media else "the model would not see that"
        super().__init__(place, f"has {', '.join(columns)} beside its prompt, but {why}")
        self.columns, self.are_media = columns, are_media


class Chosen(NamedTuple):
    """The columns that a file's problems are read from."""

    prompt: tuple[str, ...] = ()
    """Two for Alpaca's instruction and input, and none if the template is the whole prompt."""
    answer: str | None = None
    """The prompt's own column, if its chat ends with the answer."""
    in_template: tuple[str, ...] = ()
    system: str | None = None
    for_reward: tuple[str, ...] = ()
    """All the others."""
    are_numbered: bool = False
    """Whether the answers are the choices' numbers."""


@dataclass(frozen=True)
class Columns:
    """What the user said of the columns. None finds one by its aliases."""

    prompt: str | None = None
    answer: str | None = None
    template: str | None = None
    for_reward: tuple[str, ...] = ()
    needs_answer: bool = True
    are_the_envs: bool = False
    """Whether an env makes the task of each row, and grades it. The row then needs no prompt."""

    def is_header(self, cells: Iterable[str]) -> bool:
        row = _in_lower_case(dict.fromkeys(cells, ""))
        has_prompt = self._candidates("prompt", row) or any(name in row for name in templates.names_in(self.template))
        return bool(has_prompt and (self._candidates("answer", row) or not self.needs_answer))

    def choose(self, first: Row, place: str) -> Chosen:
        """Choose by a file's first row."""
        row, names = _in_lower_case(first), templates.names_in(self.template)
        is_whole = self.template is not None and templates.PROMPT not in names
        prompt = () if is_whole else self._choose_prompt(row, place)
        answer = self._choose_answer(row, prompt, place)
        # Filling the answer in would give it away, and "The answer is {answer}" is a usual instruction.
        secret = (*_NEVER_SHOWN, answer if self.needs_answer else None)
        filled = [name for name in names if name not in (templates.PROMPT, *secret)]
        in_template = tuple(name for name in filled if _value(row, name) is not _ABSENT)
        for name in filled:
            hint = did_you_mean(name, row.keys() - set(secret))
            if name not in in_template and (hint or _OF_THE_PROMPT.fullmatch(name)):
                raise BadDataError(place, f"has no column {name}, which its prompt template names.{hint}")
        if is_whole and self.prompt and self.prompt.strip().lower() not in in_template:
            raise BadDataError(
                place, f"has its prompt in {self.prompt}, which its template lacks. Add {{prompt}} to it"
            )
        if is_whole and not in_template:
            raise BadDataError(place, f"has {', '.join(row)}, and its prompt template names none. Add {{prompt}} to it")
        taken = {*prompt, answer, *in_template}
        system = next((name for name in _SYSTEM if name in row.keys() - taken - self._declared), None)
        choices = next((row[name] for name in in_template if name in templates.CHOICES), None)
        are_numbered = isinstance(_listed(choices, place), list) and _single(_value(row, answer or "")).isdecimal()
        others = tuple(name for name in row if name not in {*taken, system})
        return Chosen(prompt, answer, in_template, system, others, are_numbered)

    def problem(self, given: Row, chosen: Chosen, place: str, *, are_cells: bool) -> Problem:
        row = _in_lower_case(given)
        value = _required(row, chosen.prompt[0], place) if chosen.prompt else ""
        is_text, reply = not is_chat(value), None
        if is_text:
            rest = (as_text(row[name]) for name in chosen.prompt[1:] if not _is_empty(row.get(name)))
            messages: tuple[Message, ...] = (Message("user", "\n\n".join([as_text(value), *rest])),)
        else:
            messages, reply = read_chat(value, place)
        system = row.get(chosen.system) if chosen.system else None
        if not _is_empty(system) and messages[0].role != "system":
            messages = (Message("system", as_text(system)), *messages)
        answer = self._answer(row, chosen, reply, place, are_cells=are_cells)
        parts = {name: _part(row, name, chosen, answer, place) for name in chosen.in_template}
        if self.are_the_envs:
            return Problem(messages, answer, row, is_text, parts)
        if not (chosen.prompt or any(text.strip() for text in parts.values())):
            raise BadDataError(place, f"has an empty {' and '.join(parts)}. Fill it in, or remove the row")
        if suspects := _suspects(tuple(row), chosen, self._declared):
            _check_unused(row, suspects, "\n".join([*(one.content for one in messages), *parts.values()]), place)
        return Problem(messages, answer, row, is_text, parts)

    @cached_property
    def _declared(self) -> frozenset[str]:
        return frozenset(name.strip().lower() for name in self.for_reward)

    def _answer(self, row: Row, chosen: Chosen, reply: str | None, place: str, *, are_cells: bool) -> Any:
        column = chosen.answer
        if column in chosen.prompt and self.answer is None:
            if self.needs_answer and _is_empty(reply):
                raise BadDataError(place, "has a chat that does not end with its answer, as the rows before it do")
            return reply
        if column is None or (not self.needs_answer and _is_empty(_value(row, column))):
            return None
        value = _required(row, column, place)
        answer = _from_cell(value) if are_cells else value if isinstance(value, list | dict) else as_text(value)
        if column in row:
            row[column] = answer
        return answer

    def _candidates(self, kind: str, row: Row) -> list[str]:
        named = getattr(self, kind)
        normalised = {re.sub(r"[ -]", "_", column): column for column in row} if named is None else {}
        tiers = ALIASES[kind] if named is None else ([named.strip()], [named.strip().lower()])
        skipped = self._declared if kind == "prompt" and named is None else ()
        for tier in tiers:
            columns = (normalised.get(name, name) for name in tier)
            if found := [name for name in columns if _value(row, name) is not _ABSENT and name not in skipped]:
                return found
        return []

    def _choose_prompt(self, row: Row, place: str) -> tuple[str, ...]:
        found = self._candidates("prompt", row)
        if not found and self.are_the_envs and not self.prompt:
            return ()
        if not found:
            raise self._missing("prompt", row, place)
        if found == _ALPACA and row["instruction"] != row["input"]:
            return tuple(name for name in found if name != "input" or name not in templates.names_in(self.template))
        if len(found) == 1:
            return (found[0],)
        chats = {name: read_chat(row[name], place)[0] for name in found if is_chat(row[name])}
        if len({chats[name][-1].content if name in chats else as_text(row[name]) for name in found}) > 1:
            raise _ambiguous("prompt", sorted(found, key=chats.__contains__), place)
        # They ask the same. A chat wins only if it says more, since a template wraps only text.
        return (max(found, key=lambda name: (len(chats.get(name, "?")), name not in chats)),)

    def _choose_answer(self, row: Row, prompt: tuple[str, ...], place: str) -> str | None:
        found = self._candidates("answer", row)
        if found == ["label"] and self.answer is None:  # It is as often a category.
            found = [name for name in ("solution", "output", "label") if name in row]
        if len({as_text(_value(row, column)) for column in found}) > 1:
            if self.needs_answer:
                raise _ambiguous("answer", found, place)
            return None
        if found:
            return "label" if "label" in found else found[0]
        chat = _value(row, prompt[0]) if prompt else None
        if self.answer is None and is_chat(chat) and read_chat(chat, place)[1] is not None:
            return prompt[0]
        if self.needs_answer or self.answer:
            raise self._missing("answer", row, place)
        return None

    def _missing(self, kind: str, row: Row, place: str) -> BadDataError:
        named = getattr(self, kind)
        fix = did_you_mean(named or kind, row, f"env.{kind}_column=") or f" Name one with env.{kind}_column=NAME."
        if kind == "answer" and not named:
            fix += " Rows need none if the reward has no parameter for it."
        return BadDataError(place, f"has no column {named or kind}; it has {', '.join(row) or 'none'}.{fix}")


def _ambiguous(kind: str, found: Sequence[str], place: str) -> BadDataError:
    return BadDataError(
        place, f"has {' and '.join(found)}. Say which is the {kind}, as in env.{kind}_column={found[0]}"
    )


def _part(row: Row, column: str, chosen: Chosen, answer: Any, place: str) -> str:
    value = _value(row, column)
    if value is _ABSENT:
        raise BadDataError(place, f"has no {column}, which its prompt template names. Add it, or remove the row")
    if column in templates.CHOICES:
        value = row[column] = _listed(value, place)
    is_numbered = chosen.are_numbered and column in templates.CHOICES and isinstance(value, list)
    if is_numbered and answer == str(len(value)) and answer not in map(as_text, value):
        problem = f"has the answer {answer} and {len(value)} {column}, which are numbered from 0"
        raise BadDataError(place, f"{problem}. Count the answers from 0, or give them as letters")
    return templates.show(column, None if _is_empty(value) else value, are_numbered=chosen.are_numbered)


def _listed(choices: Any, place: str) -> Any:
    """Read the choices in a table's cell, which holds them as JSON or as pandas prints a list."""
    if not (isinstance(choices, str) and choices.lstrip().startswith(("[", "{"))):
        return choices
    parsed = parse_cell(choices)
    if not isinstance(parsed, list | dict) or len(parsed) < 2:  # Python joins the items of NumPy's ['a' 'b'].
        raise BadDataError(place, f'has the choices {choices[:60]}. Write them as JSON, as in ["a", "b"]')
    return parsed


@lru_cache(maxsize=256)
def _suspects(columns: tuple[str, ...], chosen: Chosen, declared: frozenset[str]) -> list[str]:
    """List the unused columns whose names say that they belong to the prompt."""
    used = {*chosen.prompt, chosen.answer, *(name.partition(".")[0] for name in chosen.in_template), *declared}
    known = {*(_LETTERED if _LETTERED.issubset(columns) else ()), *(() if chosen.prompt else _QUESTIONS)}
    unused = (name for name in columns if name not in used)
    return [name for name in unused if name in known or _OF_THE_PROMPT.fullmatch(name) or _MEDIA.fullmatch(name)]


def _check_unused(row: Row, suspects: Sequence[str], prompt: str, place: str) -> None:
    if media := [name for name in suspects if _MEDIA.fullmatch(name) and any(_texts(row[name]))]:
        raise UnusedColumnsError(place, media, are_media=True)
    is_unseen = {name: any(text not in prompt for text in _texts(row[name])) for name in suspects}
    if any(is_unseen.values()):
        # A short choice may be in the question by chance, and its fellows must not be shown without it.
        unseen = [name for name in suspects if is_unseen[name] or (name not in _SYSTEM and any(_texts(row[name])))]
        raise UnusedColumnsError(place, unseen, are_media=False)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif not _is_empty(value):
        yield as_text(value).strip()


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


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value is _ABSENT or (type(value) is float and math.isnan(value))


def _required(row: Row, column: str, place: str) -> Any:
    value = _value(row, column)
    if value is _ABSENT:
        raise BadDataError(place, f"has no {column}, which the rows before it have. Add it, or remove the row")
    if _is_empty(value):
        raise BadDataError(place, f"has an empty {column}. Fill it in, or remove the row")
    return value


def _single(value: Any) -> str:
    return "" if _is_empty(value) else as_text(value)


def _from_cell(text: str) -> str:
    """Undo what would fail every comparison: the spaces that a spreadsheet hides, and pandas' `42.0` and `1e-05`."""
    text = text.strip()
    if re.fullmatch(r"-?[1-9](\.[0-9]+)?[eE]-[0-9][0-9]", text):
        return format(Decimal(text).normalize(), "f")
    return re.sub(r"^(-?[1-9][0-9]*|0)\.0$", r"\1", text)
