"""Findings for a config that composes, but not as its author would expect."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlrun.config.layers import Layer, Rank, Settings
from rlrun.config.overrides import format_value
from rlrun.findings import Finding, error, needs, warning


def of_site(settings: Settings, site: Layer, replaced: Iterable[str]) -> Iterator[Finding]:
    """A file that changes a model's weights but inherits its name would get the parent's weights back."""
    named_by = settings.origins.get("model.name")
    if named_by is None or named_by.rank != Rank.PACKAGED or not named_by.group:
        return
    for key in replaced:
        if key.startswith("model.") and settings.get(key) and settings.origins[key].rank == Rank.USER:
            message = (
                f"{key} is {format_value(settings.get(key))}{settings.where(key)}, but the site file replaces it with "
                f"{format_value(site.values[key])}, as the model is named {settings.get('model.name')}. "
                "If it is another model, set model.name in that file too."
            )
            yield warning("site-replaces-path", message, key, "model.name")


def outvoted(layers: Sequence[Layer], presets: Settings, choices: Mapping[str, str]) -> dict[str, Any]:
    """What the options that the user named say of their own sections, where an experiment says otherwise."""
    said = {
        key: value
        for layer in layers
        if layer.group in ("", *choices.keys() - {"experiment"})
        for key, value in layer.values.items()
    }
    return {
        key: value
        for key, value in said.items()
        if key.partition(".")[0] in choices.keys() & {"model", "env", "algorithm", "hardware"}
        and key in presets.origins
        and presets.origins[key].group == "experiment"
        and presets.values[key] != value
    }


def of_experiment(settings: Settings) -> Iterator[Finding]:
    """The user's word should win, but an experiment comes after the options."""
    origins = settings.origins
    lost = {
        key: value for key, value in settings.outvoted.items() if key in origins and origins[key].group == "experiment"
    }
    for group in ("model", "env"):
        if (key := f"{group}.name") in lost:
            message = (
                f"{group}={lost[key]} would be ignored: the experiment has its own {group}, {settings.get(key)}"
                f"{settings.where(key)}. Drop {group}=, or copy the experiment's file and change it."
            )
            yield error("experiment-overrides-option", message, key)
            return
    if lost:
        fix = " ".join(f"{key}={format_value(value)}" for key, value in lost.items())
        message = f"The experiment overrides a part of the options that you chose. To have all of them, add {fix}."
        yield warning("experiment-overrides-option", message, *lost)


def stray_overlay(path: Path) -> Finding:
    message = f"{path} is never applied: an overlay is named after two options, joined by `_`, as in tiny_copy.yaml."
    return warning("stray-overlay", message)


def unfilled(key: str, settings: Settings) -> Finding:
    fix = f"Set values.{key.removeprefix('site.')} in the site file (`rlrun init`), or add {key}=VALUE."
    return needs("missing-site-value", f"{key} is left for your site to fill in{settings.where(key)}. {fix}", key)
