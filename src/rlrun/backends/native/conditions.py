"""Statements about the config that a framework will get. Rules are built from them.

A key is a Run key, or a native key by its newest name. `SECTION.*` stands for all native keys given in that section.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from rlrun.backends.base import Setting
from rlrun.backends.native.fixes import ManagedKeys
from rlrun.backends.native.table import KeyTable
from rlrun.backends.native.version import NativeKeys, Version
from rlrun.config.keys import DEFAULTS, FIELDS
from rlrun.config.overrides import assignment, format_value, removal
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue

Changes = Mapping[str, NativeValue | None]
"""New values for native keys. None removes one."""


@dataclass(frozen=True)
class EffectiveConfig:
    """The value that each key will have, whoever sets it: the framework, a Run key, the user, or a default."""

    run: Run
    version: Version
    table: KeyTable
    managed: ManagedKeys
    user_keys: Mapping[str, NativeValue]
    """The user's native keys."""
    default_settings: Mapping[str, Setting]
    """What rlrun writes unless a native key says otherwise."""
    implied: Mapping[str, NativeValue]
    """What the framework sets by itself, whatever it is given."""

    def __getitem__(self, key: str) -> Any:
        if key in FIELDS:
            return self.run.training_engine if key == "backend.engine" else self.run.value(key)
        name = self.version.key_name(key)
        if name in self._values:
            return self._values[name]
        if name.endswith(".*"):
            return {inner.removeprefix(name[:-1]): value for inner, value in self.user_keys_under(key).items()}
        return None

    @cached_property
    def _values(self) -> dict[str, NativeValue | None]:
        defaults = {name: setting.value for name, setting in self.default_settings.items()}
        managed = {name: setting.value for name, setting in self.managed.settings.items()}
        return {**self.table.non_null_defaults, **defaults, **self.user_keys, **managed, **self.implied}

    @property
    def native(self) -> NativeKeys:
        return NativeKeys(self.run, self.version)

    @property
    def has_exact_table(self) -> bool:
        """Whether the table is known to be that of the very framework that will run."""
        return self.table.is_installed or self.version.nearest_recorded is None

    def number(self, key: str) -> float | None:
        value = self[key]
        return value if _is_number(value) else None

    def user_keys_under(self, key: str) -> dict[str, NativeValue]:
        """Return the user's native keys that are this key, or inside it."""
        name = self.version.key_name(key).removesuffix(".*")
        return {own: value for own, value in self.user_keys.items() if own == name or own.startswith(f"{name}.")}

    def run_key(self, key: str) -> str | None:
        """Return the Run key that gives a key its value, if one does."""
        if key in FIELDS:
            return key
        name = self.version.key_name(key)
        if name in self.managed.settings:
            return self.managed.settings[name].keys[0]
        if name in self.default_settings and name not in self.user_keys:
            return self.default_settings[name].keys[0]
        return None

    def source(self, key: str) -> str:
        """Return the key that the user would type to change a key."""
        return self.run_key(key) or self.native.key(key).removesuffix(".*")

    def shown(self, key: str) -> str:
        """Return the override that gave a key its value."""
        if key.endswith(".*"):
            return self.native.key(key)
        return f"{self.source(key)}={format_value(self[self.run_key(key) or key])}"

    def undo(self, key: str) -> list[str]:
        """Return the overrides that take back a key's value. There are none if the user did not choose it."""
        run_key = self.run_key(key)
        if run_key is None:
            return self.overrides(self.undone(key))
        is_chosen = run_key in DEFAULTS and self.run.value(run_key) != DEFAULTS[run_key]
        return [assignment(run_key, DEFAULTS[run_key])] if is_chosen else []

    def undone(self, key: str) -> Changes:
        """Return the changes that take back a native key: a switch is flipped, and any other key removed."""
        user_keys = self.user_keys_under(key)
        if key.endswith(".*"):
            return dict.fromkeys(user_keys)
        return {name: not value if isinstance(value, bool) else None for name, value in user_keys.items()}

    def overrides(self, changes: Changes) -> list[str]:
        keys = {self.managed.key(name): value for name, value in changes.items()}
        return [removal(key) if value is None else assignment(key, value) for key, value in keys.items()]

    def changed(self, changes: Changes) -> EffectiveConfig:
        user_keys = {**self.user_keys, **changes}
        return replace(self, user_keys={name: value for name, value in user_keys.items() if value is not None})


@dataclass(frozen=True, eq=False)
class Condition:
    """A test of one key's value."""

    key: str
    test: Callable[[Any], bool]
    wording: str
    """What follows the key in a sentence."""
    example: Any = None
    """A value that meets it, for a fix to propose. None where removing the key does, or where the user must choose."""

    def holds(self, config: EffectiveConfig) -> bool:
        return self.test(config[self.key])

    def describe(self, config: EffectiveConfig) -> str:
        if self.key in FIELDS:
            return self.key + self.wording
        return config.version.syntax.as_written(config.version.key_name(self.key)) + self.wording

    def keys(self, config: EffectiveConfig) -> list[str]:
        """List the keys that a finding names for it."""
        if run_key := config.run_key(self.key):
            return [run_key]
        return [config.managed.key(name) for name in config.user_keys_under(self.key)] or [config.source(self.key)]

    def changes_to_meet(self, config: EffectiveConfig) -> Changes | None:
        """Return the change of native keys that makes it hold, if there is one."""
        if self.key in FIELDS:
            return None
        changes: Changes = {config.version.key_name(self.key): self.example}
        if self.example is None:
            changes = dict.fromkeys(config.user_keys_under(self.key))
        return changes if self.holds(config.changed(changes)) else None


class Pattern(NamedTuple):
    """Stands for each of the user's native keys that matches by its newest name, and that `applies` accepts."""

    regex: str
    applies: Callable[[EffectiveConfig, str], bool]


def is_set(key: str, example: NativeValue | None = None) -> Condition:
    """Hold if a flag is on the command line, even with the value 0. A rule takes a bare name to mean this."""
    return Condition(key, lambda value: value is not None and value is not False, "", example)


def on(key: str) -> Condition:
    return Condition(key, bool, "=true", True)


def off(key: str) -> Condition:
    return Condition(key, lambda value: not value, "=false", False)


def nonempty(key: str) -> Condition:
    return Condition(key, bool, " set")


def absent(key: str) -> Condition:
    return Condition(key, lambda value: value is None or value == {}, " unset")


def one_of(key: str, *values: object) -> Condition:
    """Hold for any of these values. A fix may propose the first."""
    return replace(among(key, *values), example=values[0])


def among(key: str, *values: object) -> Condition:
    """Hold for any of these values. No fix proposes one, since it would change too much."""
    return Condition(key, lambda value: value in values, f"={_either(values)}")


def none_of(key: str, *values: object, example: NativeValue | None = None) -> Condition:
    return Condition(key, lambda value: value not in values, f" other than {_either(values)}", example)


def above(key: str, limit: int, example: float | None = None) -> Condition:
    return Condition(key, lambda value: _is_number(value) and value > limit, f" above {limit}", example)


def between(key: str, low: int, high: int) -> Condition:
    return Condition(key, lambda value: _is_number(value) and low <= value <= high, f" from {low} to {high}", high)


def any_set(regex: str) -> Pattern:
    """Match the flags that are on the command line."""
    return Pattern(regex, lambda config, name: is_set(name).holds(config))


def any_known(regex: str) -> Pattern:
    """Match the keys that the framework has, and that reach it."""

    def applies(config: EffectiveConfig, name: str) -> bool:
        return config.table.find(name) is not None and not config.version.syntax.omits(config.user_keys[name])

    return Pattern(regex, applies)


def any_changed(regex: str) -> Pattern:
    """Match the keys that differ from the framework's default."""
    return Pattern(regex, lambda config, name: config.user_keys[name] != config.table.default(name))


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _either(values: Iterable[object]) -> str:
    return " or ".join(map(format_value, values))
