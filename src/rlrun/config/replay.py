"""`train --from`: a recorded run stands in for the config files and the command line that it was composed from.

What belonged to its site is left out, so composing it again is what its command would have done on this one.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlrun.config import keys
from rlrun.config.catalog import OVERLAYS, Catalog
from rlrun.config.layers import Layer, Rank
from rlrun.config.overrides import Override, literal
from rlrun.config.schema import Run
from rlrun.config.types import Mark
from rlrun.findings import RlrunError, error

_SITE_KEYS = (
    "site.",
    *(f"{key}." if key in keys.SECTIONS else key for key, marks in keys.MARKS.items() if Mark.NO_REPLAY in marks),
)
_ORDER = ("", "launcher", "backend", "hardware", "env", "model", *OVERLAYS, "algorithm", "experiment")
"""The order of the groups in the packaged config.yaml."""


def is_site_key(key: str) -> bool:
    return key.startswith(_SITE_KEYS)


def is_foreign(key: str, run: Run) -> bool:
    """Tell whether a key is a native key of another backend than the run's."""
    return key.startswith("native.") and key.split(".")[1] != run.backend.name


def composition(layers: Iterable[Layer], overrides: Iterable[Override], from_site: Iterable[str]) -> dict[str, Any]:
    """Return what `run.json` keeps, beside the overrides, for a replay."""
    files = [
        {"group": layer.group, "is_packaged": layer.rank == Rank.PACKAGED, "values": portable(layer.values)}
        for layer in layers
        if layer.group != "launcher" and portable(layer.values)
    ]
    groups = [override.key for override in overrides if override.is_group]
    return {"files": files, "groups": groups, "from_site": list(from_site)}


def portable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the values that belong to a site. A file's `site.*` keys stay, since they say what it needs of one."""
    return {
        key: value
        for key, value in values.items()
        if key.startswith("site.") or not (is_site_key(key) or key.startswith("from_env."))
    }


@dataclass(frozen=True)
class Replay:
    """A recorded run, as the overrides and files to compose it from again."""

    id: str
    name: str
    run: Run
    steps: int
    digests: Mapping[str, str | None]
    folder: Path
    """Where its record is now."""
    where: str
    overrides: Sequence[Override]
    files: Sequence[Layer]
    """Its config files, after a layer with the options' names."""
    from_site: Sequence[str]
    """The keys whose values its site gave."""
    unfamiliar: Mapping[str, Any]
    """What it sets that this site's files for the same options do not."""

    @property
    def home(self) -> Path:
        return Path(self.run.run.root, self.id)

    def under(self, typed: Sequence[Override]) -> list[Override]:
        """Return the recorded overrides, then the new ones. Choosing another option drops that group's overrides."""
        chosen = {override.key: override.value for override in typed if override.is_group}
        if "experiment" in self._changed(chosen):
            message = f"experiment= is a whole experiment, and so is the one {self.where}. Use only one of the two."
            raise RlrunError(error("conflict", message, "experiment"))
        if not typed and self.name != f"{self.run.model.name}-{self.run.env.name}" and not self.run.run.name:
            typed = [Override("run.name", literal(self.name), where=self.where)]  # Its sweep gave it that name.
        replaced = tuple(f"{group}." for group in self._changed(chosen))
        kept = (one for one in self.overrides if one.key not in chosen and not one.key.startswith(replaced))
        return [*kept, *typed]

    def layers(self, catalog: Catalog, choices: Mapping[str, str]) -> list[Layer]:
        """Return the recorded files, but this site's for the launcher and for each group whose option changed."""
        changed = self._changed(choices)
        options = {group: choices[group] for group in changed}
        groups = ("model", "env", "hardware") if "hardware" in changed else ("model", "env", "hardware", "launcher")
        for group in groups:
            if (name := self.run.value(f"{group}.name")) in catalog.options(group):
                options.setdefault(group, name)
        own = {"launcher", *changed, *(name for name, pair in OVERLAYS.items() if changed.intersection(pair))}
        labels, *found = catalog.layers(options)
        recorded_labels, *recorded = self.files
        names = {key: name for key, name in labels.values.items() if key.partition(".")[0] in own}
        layers = [replace(labels, values={**recorded_labels.values, **names})]
        layers += [self._on_backend(layer, changed) for layer in recorded if _top(layer) not in own]
        layers += [layer for layer in found if _top(layer) in own]
        if changed <= {"launcher"}:
            return sorted(layers, key=lambda layer: layer.rank)
        order = [group for group in _ORDER if group != "algorithm" or group not in choices]
        return sorted(layers, key=lambda layer: (layer.rank, [*order, _top(layer)].index(_top(layer))))

    def _changed(self, choices: Mapping[str, str]) -> set[str]:
        recorded = {override.key: override.value for override in self.overrides if override.is_group}
        recorded |= {"backend": self.run.backend.name}
        return {group for group, option in choices.items() if group == "launcher" or recorded.get(group) != option}

    def _on_backend(self, layer: Layer, changed: set[str]) -> Layer:
        """Drop the native keys that the recorded run left behind, since its author has accepted that."""
        values = {key: value for key, value in layer.values.items() if not is_foreign(key, self.run)}
        layer = layer if layer.group == "env" else replace(layer, values=values)
        return layer.without_backend_keys() if "backend" in changed else layer


def _top(layer: Layer) -> str:
    return layer.group.partition("/")[0]
