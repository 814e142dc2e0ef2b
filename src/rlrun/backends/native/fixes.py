"""Fixes for native keys: the Run key that should take a value, and the value that was meant."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from rlrun.backends.base import Setting
from rlrun.config.keys import DEFAULTS
from rlrun.config.overrides import assignment, removal
from rlrun.config.schema import Run
from rlrun.config.types import NativeScalar, NativeValue
from rlrun.findings import Finding, error

_Section = TypeVar("_Section", bound=BaseModel)
_SWITCH_WORDS = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class ManagedKeys:
    """The framework's keys that a Run's own keys decide. Names are without `native.BACKEND`."""

    run: Run
    translate: Callable[[Run], Iterable[Setting]]
    conflicting: Mapping[str, str]
    """Names that rlrun does not write, but that would restate or undo a Run key."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Names whose value means the same under one Run key, or under several with spaces between them."""

    @cached_property
    def settings(self) -> dict[str, Setting]:
        return {setting.name: setting for setting in self.translate(self.run)}

    @cached_property
    def written(self) -> dict[str, Setting]:
        """The settings that appear in any command, whatever its syntax."""
        return {name: one for name, one in self.settings.items() if one.value is not None and one.value is not False}

    def owner(self, name: str) -> str | None:
        """Return the Run key that decides a native key, if one does."""
        return self._owners.get(name)

    @cached_property
    def _owners(self) -> dict[str, str]:
        return {**self.conflicting, **{name: setting.keys[0] for name, setting in self.settings.items()}}

    def key(self, name: str) -> str:
        return f"native.{self.run.backend.name}.{name}"

    def check(self, name: str) -> Finding | None:
        """Refuse a native key that a Run key decides, also if it has underscores for a flag's dashes."""
        for spelling in (name, name.replace("_", "-")):
            if owner := self._owners.get(spelling):
                message, fix = f"{self.key(name)} is decided by {owner}.", self.replace(name, owner, spelling)
                return error("native-key-taken", message, self.key(name), owner, fix=fix)
        return None

    def move(self, name: str, target: str) -> list[str]:
        """Return the overrides that give the value of `name` to the native key `target`, or to its Run key."""
        if owner := self.owner(target):
            return self.replace(name, owner, target)
        return [removal(self.key(name)), assignment(self.key(target), self.run.native_args[name])]

    def replace(self, name: str, owner: str, spelling: str) -> list[str]:
        """Return the overrides that replace the native key `name`, which stands for `spelling`, with a Run key.

        They only remove it, unless the Run key takes the value as it is, and means the same by it.
        """
        value, keys = self.run.native_args[name], self.aliases.get(spelling, owner).split()
        changes: dict[str, NativeValue] = dict.fromkeys(keys, value)
        if isinstance(value, list) and len(value) == len(keys) > 1:
            changes = dict(zip(keys, value, strict=True))
        fix = [removal(self.key(name))]
        changed = with_checked_values(self.run, changes)
        if changed and (spelling in self.aliases or (spelling, value) in [one[:2] for one in self.translate(changed)]):
            fix += [assignment(key, new) for key, new in changes.items()]
        return fix


def guess_value(value: NativeValue, suits: Callable[[NativeValue], bool], choices: Sequence[str]) -> NativeValue | None:
    """Return the acceptable value that a refused one was plainly meant to be, if there is one."""
    guesses: list[NativeValue] = []
    if isinstance(value, list):
        mended = [next((one for one in _guesses(item, choices) if suits([one])), None) for item in value]
        items = [item for item in mended if item is not None]
        # Cutting a list short would lose the rest in silence, but among choices the message lists them.
        if items and (len(items) == len(value) or choices):
            guesses.append(items)
        if len(value) == 1 or choices:
            guesses += value[:1]
    else:
        scalars = list(_guesses(value, choices))
        guesses += [*scalars, *([one] for one in scalars if not isinstance(one, bool))]
    return next(filter(suits, guesses), None)


def _guesses(value: NativeScalar, choices: Sequence[str]) -> Iterator[NativeScalar]:
    yield value
    text = str(value).casefold()
    words: dict[str, NativeScalar] = {"true": True, "false": False, **{choice.casefold(): choice for choice in choices}}
    yield from (words[word] for word in difflib.get_close_matches(text, words))
    with suppress(ValueError, OverflowError):
        number = float(text)
        yield int(number) if number == int(number) else number
    if text in _SWITCH_WORDS:
        yield _SWITCH_WORDS[text]
    if type(value) in (int, float):
        yield text


def with_checked_values(run: Run, changes: Mapping[str, NativeValue | None]) -> Run | None:
    """Return the run with new values for some keys, or None if those keys cannot have them."""
    if not changes.keys() <= DEFAULTS.keys():
        return None
    try:
        for key, value in changes.items():
            run = _with_value(run, key.split("."), value)
    except ValidationError:
        return None
    return run


def _with_value(section: _Section, path: Sequence[str], value: NativeValue | None) -> _Section:
    name, *rest = path
    if rest:
        return section.model_copy(update={name: _with_value(getattr(section, name), rest, value)})
    return type(section).model_validate({**dict(section), name: value})
