"""The framework's keys that a Run decides, and where the value of a native key that cannot stay should go."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel, ValidationError

from rlrun.backends.fixes import assignment, removal
from rlrun.config.keys import DEFAULTS
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, error

if TYPE_CHECKING:
    from rlrun.backends.mapping import Setting

_Section = TypeVar("_Section", bound=BaseModel)


@dataclass(frozen=True)
class Owners:
    """Names are the framework's own, without `native.BACKEND`."""

    run: Run
    decide: Callable[[Run], Iterable[Setting]]
    rivals: Mapping[str, str]
    """Names that are never written, but would restate or undo a Run key."""
    synonyms: Mapping[str, str] = field(default_factory=dict)
    """Names whose value means the same under one Run key, or under several with spaces between them."""

    @cached_property
    def settings(self) -> list[Setting]:
        return list(self.decide(self.run))

    @property
    def written(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.value is not None and setting.value is not False]

    @cached_property
    def _by_name(self) -> dict[str, str]:
        return {**self.rivals, **{setting.name: setting.keys[0] for setting in self.settings}}

    def of(self, name: str) -> str | None:
        return self._by_name.get(name)

    def key(self, name: str) -> str:
        return f"native.{self.run.backend.name}.{name}"

    def taken(self, name: str, spelt: str | None = None) -> Finding | None:
        """The error for a native key that the Run decides. `spelt` is the framework's spelling of it."""
        if (owner := self.of(spelt or name)) is None:
            return None
        fix = self._handed_over(name, spelt or name, owner) or f"Use {removal(self.key(name))}, and set only that."
        return error("native-key-taken", f"{self.key(name)} is decided by {owner}. {fix}", self.key(name), owner)

    def instead(self, name: str, meant: str | None) -> str:
        """The sentence that takes a native key away, and gives its value to the one that was meant, or to its owner."""
        if meant and (owner := self.of(meant)):
            return self.hand_over(name, owner, meant)
        moved = f" {assignment(self.key(meant), self.run.native_args[name])}" if meant else ""
        return f"Use {removal(self.key(name))}{moved}."

    def hand_over(self, name: str, owner: str, meant: str | None = None) -> str:
        """The same for a native key whose job is a Run key's."""
        by_hand = f"Use {removal(self.key(name))}, and set {owner}, which decides that."
        return self._handed_over(name, meant or name, owner) or by_hand

    def lacking(
        self, title: str, declared: str, lacks: Callable[[str], bool], other_version: str | None = None
    ) -> Iterator[Finding]:
        """A fork or another version may not have all that rlrun writes for the declared one."""
        if lost := [setting for setting in self.written if lacks(setting.name)]:
            names = ", ".join(setting.name for setting in lost[:3]) + (f" and {len(lost) - 3} more" * (len(lost) > 3))
            message = (
                f"rlrun writes {names} for {declared}, which {title} does not have. Give an install of {declared} "
                f"under backends.{self.run.backend.name} in the site file"
            )
            message += (
                f", or say that yours is nearer to another. Try backend.version={other_version}."
                if other_version
                else "."
            )
            keys = dict.fromkeys(setting.keys[0] for setting in lost)
            yield error("other-dialect", message, *keys, "backend.version")

    def _handed_over(self, name: str, meant: str, owner: str) -> str | None:
        """None unless the Run's keys take the value as it is, and mean the same by it."""
        value, keys = self.run.native_args[name], self.synonyms.get(meant, owner).split()
        values = value if isinstance(value, list) and len(value) == len(keys) > 1 else [value] * len(keys)
        changes: dict[str, NativeValue] = dict(zip(keys, values, strict=True))
        if (changed := _changed(self.run, changes)) is None:
            return None
        if meant not in self.synonyms and (meant, value) not in [setting[:2] for setting in self.decide(changed)]:
            return None
        return f"Use {removal(self.key(name))} {' '.join(assignment(*change) for change in changes.items())}."


def _changed(run: Run, changes: Mapping[str, NativeValue]) -> Run | None:
    if not changes.keys() <= DEFAULTS.keys():
        return None
    try:
        for key, value in changes.items():
            run = _with(run, key.split("."), value)
    except ValidationError:
        return None
    return run


def _with(section: _Section, path: Sequence[str], value: NativeValue) -> _Section:
    name, *rest = path
    if rest:
        return section.model_copy(update={name: _with(getattr(section, name), rest, value)})
    return type(section).model_validate({**dict(section), name: value})
