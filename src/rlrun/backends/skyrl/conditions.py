"""Statements about a run's config, from which the rules among SkyRL's keys are built.

A key is a Run key, or SkyRL's own by its newest name. `SECTION.*` stands for all that the run sets in that section.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rlrun.backends.fixes import assignment
from rlrun.backends.skyrl.dialects import dialect_of
from rlrun.backends.skyrl.key_table import KeyTable
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue

NATIVE = "native.skyrl."
Changes = Mapping[str, NativeValue | None]
"""New values for native keys; None removes one."""


def override(name: str, value: NativeValue | None) -> str:
    """As it is pasted into a shell."""
    return assignment(NATIVE + name, value)


def as_overrides(changes: Changes) -> str:
    return " ".join(override(name, value) for name, value in changes.items())


def is_native(key: str) -> bool:
    return key.startswith(("trainer.", "generator.", "data.", "environment."))


@dataclass(frozen=True)
class Config:
    """What SkyRL will have for the keys that rlrun does not write."""

    run: Run
    table: KeyTable
    native: Mapping[str, NativeValue]

    def __getitem__(self, key: str) -> Any:
        if not is_native(key):
            return self.run.training_engine if key == "backend.engine" else self.run.value(key)
        if key.endswith(".*"):
            return {name.removeprefix(self.name(key)[:-1]): value for name, value in self.given(key).items()}
        known = self.table.keys.get(self.name(key))
        return self.native.get(self.name(key), known and known.default)

    def name(self, key: str) -> str:
        return dialect_of(self.run).name_of(key)

    def given(self, key: str) -> dict[str, NativeValue]:
        """The run's native keys that are this key, or inside it."""
        name = self.name(key)
        inside = name[:-1] if name.endswith(".*") else f"{name}."
        return {own: value for own, value in self.native.items() if own == name or own.startswith(inside)}

    def changed(self, changes: Changes) -> Config:
        native = {**self.native, **changes}
        return replace(self, native={name: value for name, value in native.items() if value is not None})


@dataclass(frozen=True, eq=False)
class Condition:
    key: str
    test: Callable[[Any], bool]
    wording: str
    """What follows the key in a sentence."""
    example: Any = None
    """A value that meets it. None where removing the key does, or where only the user can know one."""

    def holds(self, config: Config) -> bool:
        return self.test(config[self.key])

    def said(self, config: Config) -> str:
        return config.name(self.key) + self.wording

    def keys(self, config: Config) -> list[str]:
        if not is_native(self.key):
            return [self.key]
        return [NATIVE + name for name in config.given(self.key) or [config.name(self.key).removesuffix(".*")]]

    def met(self, config: Config) -> Changes | None:
        """The change of native keys that makes it hold."""
        if not is_native(self.key):
            return None
        removal = dict.fromkeys(config.given(self.key))
        changes = removal if self.example is None else {config.name(self.key): self.example}
        return changes if self.holds(config.changed(changes)) else None

    def undone(self, config: Config) -> Changes | None:
        """The change of native keys that ends it."""
        given = config.given(self.key) if is_native(self.key) else {}
        changes = {name: not value if isinstance(value, bool) else None for name, value in given.items()}
        changes = dict.fromkeys(given) if self.key.endswith(".*") else changes
        return None if self.holds(config.changed(changes)) else changes


def on(key: str) -> Condition:
    return Condition(key, bool, "=true", True)


def off(key: str) -> Condition:
    return Condition(key, lambda value: not value, "=false", False)


def given(key: str) -> Condition:
    return Condition(key, bool, " set")


def absent(key: str) -> Condition:
    return Condition(key, lambda value: value is None or value == {}, " unset")


def one_of(key: str, *values: object) -> Condition:
    return Condition(key, lambda value: value in values, f"={' or '.join(map(format_value, values))}", values[0])


def none_of(key: str, *values: object) -> Condition:
    return Condition(key, lambda value: value not in values, f" other than {' or '.join(map(format_value, values))}")


def above(key: str, limit: int, example: float | None = None) -> Condition:
    return Condition(key, lambda value: isinstance(value, int | float) and value > limit, f" above {limit}", example)


def between(key: str, low: int, high: int) -> Condition:
    return Condition(key, lambda value: low <= value <= high, f" from {low} to {high}", high)


def listed(conditions: Iterable[Condition], config: Config) -> str:
    return " and ".join(condition.said(config) for condition in conditions)
