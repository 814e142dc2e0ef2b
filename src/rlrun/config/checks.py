"""Findings for a config that composes, but not as its author would expect."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlrun.config.layers import Layer, Rank, Settings
from rlrun.config.overrides import format_value
from rlrun.findings import Finding, error, needs, warning


def check_site_paths(settings: Settings, site: Layer, replaced: Iterable[str]) -> Iterator[Finding]:
    """Warn if a file sets a model's weights but inherits its name, so that the site puts the parent's back."""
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


def overridden_options(layers: Sequence[Layer], presets: Settings, choices: Mapping[str, str]) -> dict[str, Any]:
    """Return the values that the user's options set in their own sections, and that an experiment overrides."""
    chosen = {
        key: value
        for layer in layers
        if layer.group in ("", *choices.keys() - {"experiment"})
        for key, value in layer.values.items()
    }
    return {
        key: value
        for key, value in chosen.items()
        if key.partition(".")[0] in choices.keys() & {"model", "env", "algorithm", "hardware"}
        and key in presets.origins
        and presets.origins[key].group == "experiment"
        and presets.values[key] != value
    }


def check_experiment(settings: Settings) -> Iterator[Finding]:
    """Report what an experiment overrides of the user's options. The user should win, but it is applied later."""
    origins = settings.origins
    lost = {
        key: value
        for key, value in settings.overridden.items()
        if key in origins and origins[key].group == "experiment"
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
        fix = [f"{key}={format_value(value)}" for key, value in lost.items()]
        message = "The experiment overrides a part of the options that you chose."
        yield warning("experiment-overrides-option", message, *lost, fix=fix)


def unused_overlay(path: Path) -> Finding:
    message = f"{path} is never applied: an overlay is named after two options, joined by `_`, as in tiny_copy.yaml."
    return warning("stray-overlay", message)


def missing_site_value(key: str, settings: Settings) -> Finding:
    fix = f"Set values.{key.removeprefix('site.')} in the site file (`rlrun init`), or add {key}=VALUE."
    return needs("missing-site-value", f"{key} is left for your site to fill in{settings.where(key)}. {fix}", key)
