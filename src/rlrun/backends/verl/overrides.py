"""Settings in Hydra's override grammar, which needs to know the keys that verl's config already has."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rlrun.backends.base import Argument
from rlrun.backends.mapping import Setting, shared_argument
from rlrun.backends.verl import key_table
from rlrun.config.overrides import format_value, literal
from rlrun.config.schema import Run
from rlrun.findings import Finding, warning


def as_overrides(run: Run, settings: Iterable[Setting]) -> list[Argument]:
    """A new key gets `++`, which also serves where a fork's config has it."""
    table = key_table.of(run)
    return [
        shared_argument((f"{'' if table.is_in_yaml(name) else '++'}{name}={format_value(literal(value))}",), keys)
        for name, value, keys in settings
        if value is not None
    ]


def check_text(settings: Iterable[Setting]) -> Iterator[Finding]:
    for _, value, (key, *_) in settings:
        if "${" in str(value):
            message = (
                f"{key} holds `${{`. verl's parser gets it as it is, but its trainer resolves the config a second "
                "time, and then takes it for a reference to one of verl's keys. Unless it is one, use another name."
            )
            yield warning("resolved-twice", message, key)
