"""Settings that a version has no key, or no value, for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rlrun.backends.base import Setting
from rlrun.backends.native.fixes import with_checked_values
from rlrun.backends.native.version import Version
from rlrun.config.keys import DEFAULTS
from rlrun.config.overrides import assignment, format_value
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, error


class Missing(NamedTuple):
    """A setting, by the version's name for its key, that the version would not carry out."""

    setting: Setting
    implied: NativeValue | None = None
    """What the version does in its place, if that is known."""


def find_missing(run: Run, version: Version, settings: Iterable[Setting]) -> Iterator[Missing]:
    table = version.table(version.engine_of(run))
    for setting in settings:
        name, value, _ = setting
        if value is None or version.syntax.omits(value):
            continue
        if table.has(name):
            if isinstance(value, str) and value not in (table.choices(name) or [value]):
                yield Missing(setting)
            continue
        newest = next((one for one in version.newest_names(name) if one in version.without_key), None)
        if newest is None:
            yield Missing(setting)
            continue
        rule = version.without_key[newest]
        implied = rule(run) if callable(rule) else rule
        if implied is not None and implied != value:
            yield Missing(setting, implied)


def check_missing(
    run: Run, version: Version, versions: Sequence[Version], missing: Callable[[Run], Iterable[Missing]]
) -> Iterator[Finding]:
    """Refuse each Run key that needs what the version lacks, once, unless its cell in the support table does."""
    table, by_key = version.table(version.engine_of(run)), dict[str, Missing]()
    for one in missing(run):
        by_key.setdefault(one.setting.keys[0], one)
    for key, ((name, value, keys), implied) in by_key.items():
        if key in version.support and version.support[key].level == "unsupported":
            continue
        written = version.syntax.as_written(name)
        if table.has(name):
            reason = f"its {written} has no {format_value(value)}"
        else:
            instead = "" if implied is None else f", and acts as if that were {format_value(implied)}"
            reason = f"it has no {written}{instead}"
        subject = f"{key}={format_value(run.value(key))}" if key in DEFAULTS else key
        message = f"{subject} is not supported by {table.title}: {reason}."

        def mends(other: NativeValue | None, key: str = key) -> bool:
            changed = with_checked_values(run, {key: other})
            return bool(changed and all(one.setting.keys[0] != key for one in missing(changed)))

        fix = [assignment(key, other) for other in (implied, DEFAULTS.get(key)) if mends(other)][:1]
        first = _first_with(versions, version.newest_names(name)[0], value, version.engine_of(run))
        otherwise = f"{first.framework} {first.name}, which has it" if first else ""
        yield error("unsupported", message, *keys, fix=fix, otherwise=otherwise)


def _first_with(versions: Sequence[Version], name: str, value: NativeValue | None, engine: str) -> Version | None:
    """Find the oldest recorded release that takes a key with this value."""
    for version in reversed(versions):
        if engine in version.engines and not version.nearest_recorded:
            table, own = version.table(engine), version.key_name(name)
            if table.has(own) and str(value) in (table.choices(own) or [str(value)]):
                return version
    return None
