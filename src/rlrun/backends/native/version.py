"""A release of a framework, as data.

A backend's code names each key as one release does, which is called the newest: the first of its `VERSIONS`. Any other
`Version`, older or later, gives its own names.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from rlrun.backends.base import Argument, Setting
from rlrun.backends.native.syntax import NULL_KEYS, Syntax
from rlrun.backends.native.table import KeyTable, parse_entries
from rlrun.backends.support import Evidence, Support
from rlrun.config import overrides
from rlrun.config.installed import Installed
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue

_V = TypeVar("_V", bound="Version")
Implied = NativeValue | Callable[[Run], NativeValue | None] | None
"""A key's value, or a function of the run that gives it. None is for a key that any run can do without."""
ANY_ENGINE = "any"
"""The name of the key table of a framework that has only one."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Version:
    """One release. A backend subclasses this to add the features in which its releases differ.

    In `key_names` and `moved_keys`, a name that ends in a dot stands for a whole section, and the first match counts.
    """

    framework: str
    name: str
    entrypoint: str
    other_entrypoints: Collection[str] = ()
    """More of the framework's own, which take the same keys."""
    syntax: Syntax
    keys_folder: Path
    """Holds `NAME.txt`, or `NAME-ENGINE.txt` for each of `engines`."""
    engines: Sequence[str] = (ANY_ENGINE,)
    """The training engines that have a key table each, the usual one first."""
    nearest_recorded: str | None = None
    """For a version whose keys are not recorded: the release whose table stands in."""
    known_keys: Collection[str] = ()
    """For a version whose keys are not recorded: those that it is known to have beyond that table."""
    undeclared_keys: str = ""
    """See `KeyTable.undeclared`."""
    key_names: Mapping[str, str] = field(default_factory=dict)
    """Its own name for each key that the newest release names otherwise."""
    without_key: Mapping[str, Implied] = field(default_factory=dict)
    """What the framework did before it had each key that rlrun writes, by the key's newest name. If its table lacks
    the key, a run that asks for just that leaves the key out, and any other is unsupported."""
    moved_keys: Sequence[tuple[str, str]] = ()
    """Names that users bring from other releases, each with its name in this one."""
    removed_keys: Mapping[str, str] = field(default_factory=dict)
    """Patterns of keys that it no longer has, each with the reason as a clause."""
    stale_keys: str = ""
    """A pattern of moved or removed keys that its config still accepts, though nothing reads them."""
    support: Mapping[str, Support] = field(default_factory=dict)
    """The cells in which it differs from the backend's table."""
    evidence: Evidence
    """The strongest that it has. The cells that it takes from the backend's table claim no more."""
    metrics: Mapping[str, str] = field(default_factory=dict)
    """Its name, or a pattern of names, for each of rlrun's metrics."""
    installed: Installed | None = None
    """The user's own install, whose keys take the place of the recorded ones."""

    def key_name(self, name: str) -> str:
        """Return this release's name for a key of the newest."""
        return _key_name(self, name) if self.key_names else name

    def newest_names(self, name: str) -> list[str]:
        """List what the newest release may call one of this release's keys. Renamed sections can allow several."""
        names = (*_renamed(name, ((own, newest) for newest, own in self.key_names.items())), name)
        return [newest for newest in names if self.key_name(newest) == name]

    def with_own_names(self, table: Mapping[str, str]) -> Mapping[str, str]:
        """Add this release's name for each key of a table."""
        return {**{self.key_name(name): value for name, value in table.items()}, **table} if self.key_names else table

    def own_settings(self, settings: Iterable[Setting]) -> list[Setting]:
        """Rename settings for this release."""
        if not self.key_names:
            return list(settings)
        return [Setting(self.key_name(name), value, keys) for name, value, keys in settings]

    def moved_to(self, name: str) -> Iterator[str]:
        """List the names that a key of another release may have in this one."""
        return _renamed(name, self.moved_keys)

    def engine_of(self, run: Run) -> str:
        return run.training_engine if run.training_engine in self.engines else self.engines[0]

    def table(self, engine: str | None = None) -> KeyTable:
        """Return the keys of the user's install, or else the recorded ones."""
        engine = engine or self.engines[0]
        if self.installed and engine in self.installed.tables:
            return installed_table(self.framework, self.installed, engine, self.undeclared_keys)
        return self.recorded_table(engine)

    def recorded_table(self, engine: str | None = None) -> KeyTable:
        release, engine = self.nearest_recorded or self.name, engine or self.engines[0]
        return recorded_table(self.framework, self.keys_folder, release, engine, self.undeclared_keys)

    def fitted(self, installed: Installed) -> Self:
        """Return this release with an install's keys. A subclass may also work its features out from them."""
        return replace(self, installed=installed)

    def arguments(self, run: Run, settings: Iterable[Setting]) -> list[Argument]:
        """Write settings, which have this release's names, for its command line."""
        return self.syntax.write(settings, self.table(self.engine_of(run)))

    def runs_users_code(self, run: Run) -> bool:
        """Tell whether the entry point is a fork's, which may have any key."""
        return run.backend.entrypoint is not None and run.backend.entrypoint not in self.other_entrypoints


def choose(versions: Sequence[_V], name: str | None, installed: Installed | None = None) -> _V:
    """Return the version of this name, or the one that an install is.

    Any other name is an install's own number, or is refused by the plan. The nearest older release stands in for it.
    """
    if installed:
        return cast(_V, _fitted(choose(versions, installed.release or installed.version or name), installed))
    for version in versions:
        if version.name == name:
            return version
    numbered = sorted((version for version in versions if numbers(version.name)), key=lambda one: numbers(one.name))
    older = [version for version in numbered if numbers(version.name)[:2] <= numbers(name)[:2]]
    return (older or numbered[:1])[-1] if numbers(name) and numbered else versions[0]


def numbers(version: str | None) -> list[int]:
    """Return the numbers that a version starts with: [0, 5, 0] for `0.5.0.dev`."""
    return [int(number) for number in re.findall(r"\d{1,9}", version or "")[:3]]


@cache
def _fitted(version: Version, installed: Installed) -> Version:
    return version.fitted(installed)


@dataclass(frozen=True)
class NativeKeys:
    """A run's native keys, by the names of the newest release."""

    run: Run
    version: Version

    def __contains__(self, name: str) -> bool:
        own, native = self.version.key_name(name), self.run.native_args
        return own in native or (NULL_KEYS in native and own in self.version.syntax.nulls(native))

    def get(self, name: str, default: Any = None) -> Any:
        return self.run.native_args.get(self.version.key_name(name), default)

    def count(self, name: str, default: int = 0) -> int:
        """Return a key's value if it is a whole number above 0. Any other value has a finding of its own."""
        value = self.get(name)
        return value if type(value) is int and value > 0 else default

    def key(self, name: str) -> str:
        """Return the key as the user types it."""
        return f"native.{self.run.backend.name}.{self.version.key_name(name)}"

    def assignment(self, name: str, value: NativeValue) -> str:
        return overrides.assignment(self.key(name), value)

    def removal(self, name: str) -> str:
        return overrides.removal(self.key(name))


@cache
def _key_name(version: Version, name: str) -> str:
    return next(_renamed(name, version.key_names.items()), name)


def _renamed(name: str, pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    for old, new in pairs:
        if name == old or (old.endswith(".") and name.startswith(old)):
            yield new + name.removeprefix(old)


@cache
def recorded_table(framework: str, folder: Path, release: str, engine: str, undeclared: str) -> KeyTable:
    entries = parse_entries(table_file(folder, release, engine).read_text(encoding="utf-8"))
    return KeyTable(f"{framework} {release}", entries, undeclared=undeclared)


@cache
def installed_table(framework: str, installed: Installed, engine: str, undeclared: str) -> KeyTable:
    title = f"your {framework} {installed.version or ''}".rstrip()
    return KeyTable(title, installed.tables[engine], is_installed=True, undeclared=undeclared)


def table_file(folder: Path, release: str, engine: str) -> Path:
    return folder / (f"{release}.txt" if engine == ANY_ENGINE else f"{release}-{engine}.txt")
