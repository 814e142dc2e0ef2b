"""The flags that a command will have, whoever set them, and rules between two of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rlrun.backends.mapping import Setting
from rlrun.config.keys import DEFAULTS
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, error, warning

_OFF = {"-parallel-size": 1, "cpu-offloading-num-layers": 0, "min-lr": 0}
"""Values that turn their feature off, by the end of the flag's name."""


class Given:
    """A condition is a flag's name, which holds if it is on, or `NAME=VALUE|VALUE`.

    `implied` is what the framework sets by itself.
    """

    def __init__(
        self,
        run: Run,
        settings: Iterable[Setting],
        implied: Mapping[str, NativeValue] | None = None,
        title: str = "Megatron",
    ) -> None:
        self.run, self.title = run, title
        self._decided = {setting.name: setting for setting in settings}
        self._implied = implied or {}
        values = {**run.native_args, **{name: one.value for name, one in self._decided.items()}, **self._implied}
        self.values = {name: value for name, value in values.items() if value is not None and value is not False}

    def holds(self, condition: str) -> bool:
        name, _, wanted = condition.partition("=")
        if name not in self.values:
            return False
        value = self.values[name]
        if wanted:
            return str(value) in wanted.split("|")
        return next((value != off for ending, off in _OFF.items() if name.endswith(ending)), True)

    def number(self, name: str) -> float | None:
        value = self.values.get(name)
        return value if isinstance(value, int | float) and value is not True else None

    def key(self, condition: str) -> str:
        name = _name(condition)
        return self._decided[name].keys[0] if name in self._decided else f"native.{self.run.backend.name}.{name}"

    def shown(self, condition: str) -> str:
        """The override that made it hold."""
        name, key = _name(condition), self.key(condition)
        return f"{key}={format_value(self.run.value(key) if name in self._decided else self.values[name])}"

    def undoing(self, condition: str) -> str | None:
        name, key = _name(condition), self.key(condition)
        if name in self._implied:
            return None
        if name not in self._decided:
            return f"{key}=false"
        return (
            f"{key}={format_value(DEFAULTS[key])}" if key in DEFAULTS and self.run.value(key) != DEFAULTS[key] else None
        )

    def is_native(self, condition: str) -> bool:
        return _name(condition) not in self._decided and _name(condition) not in self._implied


class Needs(NamedTuple):
    """Where `flag` holds, each of `others` must."""

    flag: str
    others: Sequence[str]
    fix: str = ""
    """Overrides that bring them about, with {} before a native flag; without any, the flag is taken back."""


class Clash(NamedTuple):
    """`flag` cannot hold beside any of `others`. It is the one to give way."""

    flag: str
    others: Sequence[str]


def unmet(given: Given, rules: Iterable[Needs]) -> Iterator[Finding]:
    for rule, missing, fix in _lacking(given, rules):
        message = f"{given.title} refuses {given.shown(rule.flag)} without {missing}. Use {fix}."
        yield error("conflict", message, given.key(rule.flag), *map(given.key, rule.others))


def idle(given: Given, rules: Iterable[Needs]) -> Iterator[Finding]:
    """For flags that are accepted, but only read where the others hold."""
    for rule, missing, fix in _lacking(given, rules):
        message = f"{given.shown(rule.flag)} has no effect without {missing}. Use {fix}."
        yield warning("no-effect", message, given.key(rule.flag), *map(given.key, rule.others))


def clashing(given: Given, rules: Iterable[Clash]) -> Iterator[Finding]:
    for flag, others in rules:
        for other in filter(given.holds, others if given.holds(flag) else ()):
            fix = " or ".join(filter(None, map(given.undoing, (flag, other))))
            message = f"{given.title} refuses {given.shown(flag)} beside {given.shown(other)}. Use {fix}."
            yield error("conflict", message, given.key(flag), given.key(other))


def _lacking(given: Given, rules: Iterable[Needs]) -> Iterator[tuple[Needs, str, str]]:
    for rule in rules:
        if given.holds(rule.flag) and (missing := [other for other in rule.others if not given.holds(other)]):
            fixes = [rule.fix.replace("{}", f"native.{given.run.backend.name}."), given.undoing(rule.flag)]
            yield rule, " and ".join(map(_as_flag, missing)), " or ".join(filter(None, fixes))


def _name(condition: str) -> str:
    return condition.partition("=")[0]


def _as_flag(condition: str) -> str:
    above_one = " above 1" if condition.endswith("-parallel-size") else ""
    return f"--{condition.replace('=', ' ').replace('|', ' or ')}{above_one}"
