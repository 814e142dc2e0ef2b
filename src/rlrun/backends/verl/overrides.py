"""Settings in Hydra's override grammar, which needs to know the keys that verl's config already has."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from importlib import resources

from rlrun.backends.base import Argument
from rlrun.backends.mapping import Setting
from rlrun.backends.verl import layout
from rlrun.config.overrides import literal, spell
from rlrun.config.schema import Run
from rlrun.findings import Finding, warning


def _read_keys(config: str) -> frozenset[str]:
    """Each line of the file is a section, and then the names in it."""
    lines = resources.files(__package__).joinpath("keys", f"{config}.txt").read_text().splitlines()
    rows = (line.split() for line in lines if not line.startswith("#"))
    return frozenset(f"{section}{name}" for section, *names in rows for name in names)


_LEGACY_KEYS = _read_keys(f"{layout.LEGACY}-fsdp") | {"hydra.run.dir"}
_CURRENT_KEYS = {
    engine: _read_keys(f"{layout.CURRENT}-{engine}") | {"hydra.run.dir", "model_engine"}
    for engine in ("fsdp", "megatron")
}


def known_keys(run: Run) -> frozenset[str]:
    return _LEGACY_KEYS if layout.is_legacy(run) else _CURRENT_KEYS[run.training_engine]


def as_overrides(run: Run, settings: Iterable[Setting]) -> list[Argument]:
    """A new key gets `++`, which also serves where a fork's config has it."""
    known = known_keys(run)
    return [
        Argument((f"{'' if name in known else '++'}{name}={spell(literal(value))}",), keys)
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
