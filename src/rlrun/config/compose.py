"""One point of a sweep becomes one Run, with findings where that is not what its author would expect.

Files are read once for each combination of options.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlrun.config import from_env, keys
from rlrun.config.catalog import GROUPS, Catalog
from rlrun.config.layers import (
    REMOVED,
    Layer,
    Rank,
    Settings,
    misplaced_keys,
    replaces,
    unknown_keys,
    update_dependent_defaults,
)
from rlrun.config.overrides import TYPED, Override, Repeat, format_value
from rlrun.config.replay import Replay, composition
from rlrun.config.resolve import Interpolator, Validator, missing_site_values, resolve
from rlrun.config.schema import Run
from rlrun.config.schema.env import is_gym
from rlrun.config.schema.placement import LAUNCHER_PROPERTIES
from rlrun.config.site import Site
from rlrun.findings import Finding, RlrunError, call_once, error, needs, note, warning

_MULTI_NODE_LAUNCHER = "slurm"
"""The default launcher of a run on several nodes."""

_Choices = tuple[tuple[str, str], ...]
_Selection = tuple[Settings, dict[str, from_env.Variable]]


@dataclass(frozen=True)
class Composed:
    """A Run, with the settings and overrides that it was composed from."""

    run: Run
    settings: Settings
    """The unresolved values, and where each came from."""
    overrides: Sequence[Override]
    """The overrides from `--from-env`, then those that were typed or are a sweep's."""
    before_site: Mapping[str, Any]
    """For each key that the site file set, the value that it replaced."""
    findings: Sequence[Finding]

    def unresolved(self) -> dict[str, Any]:
        """Return the whole config, with its interpolations as they were written."""
        whole = dict(keys.flatten(self.run.model_dump()))
        written = {key: value for key, value in self.settings.values.items() if "${" in str(value)}
        return keys.nest({key: written.get(key, value) for key, value in whole.items()})

    def composition(self) -> dict[str, Any]:
        return composition(self.settings.files, self.overrides, self.before_site)


class Composer:
    """Merges config files, the site file, environment variables and overrides into Runs."""

    def __init__(self, catalog: Catalog, *, apply_variables: bool = False, replay: Replay | None = None) -> None:
        self._catalog, self._apply_variables, self._replay = catalog, apply_variables, replay
        self._backends = catalog.options("backend")
        self.site = Site.load(self._backends, catalog.options("launcher"))
        self.findings = [
            *self.site.misspelt_models(catalog.options("model")),
            *map(_unused_overlay, catalog.unused_overlays()),
        ]
        """Findings about the files themselves, whichever point is composed."""
        self._interpolator, self._validator = Interpolator(), Validator()
        self._read: Callable[[_Choices], _Selection] = partial(call_once, {}, self._read_files)

    def compose(self, typed: Sequence[Override]) -> Composed:
        typed = self._replay.under(typed) if self._replay else typed
        presets, variables = self._select(typed)
        typed = [
            _resolve_repeat(override, presets) for override in typed if not self._is_harmless_removal(override, presets)
        ]
        findings = list(from_env.unused(variables, applied=self._apply_variables))
        if not self._apply_variables:
            return self._merge(presets, {}, typed, findings)

        typed_keys = {override.key for override in typed}
        implied = {}
        for name, variable in variables.items():
            overrides = from_env.as_overrides(name, variable, presets, self._catalog)
            # One variable's overrides apply together or not at all: `env=` also beats a variable's env file.
            if typed_keys.isdisjoint(override.key for override in overrides):
                implied[name] = overrides
            else:
                findings.append(note("variable-not-used", f"{name} is not used: the command line overrides it."))
        if not presets.has("from_env"):
            findings.append(note("variable-not-used", "--from-env changes nothing: these presets read no variables."))
        presets, _ = self._select([*(override for found in implied.values() for override in found), *typed])
        composed = self._merge(presets, implied, typed, findings)
        for name, variable in variables.items():
            if variable.read_as == "samples_per_update" and variable.key not in typed_keys:
                implied[name] = [from_env.minibatches(name, composed.run.algorithm.samples_per_step)]
                composed = self._merge(presets, implied, typed, findings)
        return composed

    def _select(self, overrides: Sequence[Override]) -> _Selection:
        """Return the files' settings for these options, and the script variables that they declare."""
        choices = tuple((override.key, override.value) for override in overrides if override.is_group)
        typed = {override.key: override.value for override in overrides}
        if self._is_custom_env(choices, typed):
            choices = (*choices, ("env", "custom"))
        if "launcher" in typed:
            return self._read(choices)
        multi_node = (*choices, ("launcher", _MULTI_NODE_LAUNCHER))
        try:
            presets, variables = self._read(choices)
        except RlrunError:
            # The printed config of a run on several nodes names the launcher that was chosen for them.
            with contextlib.suppress(RlrunError):
                if _has_several_nodes(self._read(multi_node)[0], typed):
                    return self._read(multi_node)
            raise
        launcher = LAUNCHER_PROPERTIES.get(str(presets.get("launcher.name")))
        if launcher and not launcher.is_multi_node and _has_several_nodes(presets, typed):
            return self._read(multi_node)
        return presets, variables

    def _is_custom_env(self, choices: _Choices, typed: Mapping[str, Any]) -> bool:
        """Tell whether the user brings data and a reward, and chose no env whose prompts and limits could apply."""
        if "env" in typed or self._replay:
            return False
        try:
            presets, _ = self._read(choices)
        except RlrunError:
            return False
        own = {key: value for key, value in presets.values.items() if presets.origins[key].rank == Rank.USER}
        own |= typed
        data, has_reward = own.get("env.train_data"), own.get("env.reward") not in (None, REMOVED)
        has_agent = any(map(own.get, keys.AGENTS))
        if has_agent or is_gym(data) or any(keys.mapping_of(key) == "env.train_data" for key in own):
            return self._catalog.is_inherited("env", dict(choices))
        if data in (None, REMOVED) or str(data).isidentifier():  # A built-in data set has a bare name.
            return False
        # With only data, a framework's native env may be meant, but never the toy task that a bare `train` has.
        return (has_reward or presets.get("env.name") == "pick") and self._catalog.is_inherited("env", dict(choices))

    def _read_files(self, choices: _Choices) -> _Selection:
        catalog, replay = self._catalog, self._replay
        layers = replay.layers(catalog, dict(choices)) if replay else catalog.layers(dict(choices))
        presets = self._apply(Settings(files=layers), layers)
        presets.overridden = _overridden_options(layers, presets, dict(choices))
        _drop_env_keys_of_other_backends(presets)
        return presets, from_env.declared_and_set(presets)

    def _merge(
        self,
        presets: Settings,
        implied: Mapping[str, Sequence[Override]],
        typed: Sequence[Override],
        findings: Sequence[Finding],
    ) -> Composed:
        above_site = [_layer(Rank.ENVIRONMENT, f"from ${name}", found) for name, found in implied.items()]
        # A sweep's file stands for a command line. It has a separate layer only so that messages can name it.
        places = sorted(dict.fromkeys(override.where for override in typed), key=lambda where: where == TYPED)
        above_site += [
            _layer(Rank.COMMAND_LINE, where, [one for one in typed if one.where == where]) for where in places
        ]
        settings = self._apply(presets.copy(), above_site)
        site = self.site.layer(settings)
        before_site = {
            key: settings.get(key) for key in site.values if not any(key in layer.values for layer in above_site)
        }
        findings = [*findings, *_check_site_paths(settings, site, before_site)]
        for key in before_site:
            settings.values[key], settings.origins[key] = site.values[key], site
        # A value that is built from the site's is the same experiment on every site.
        before_site |= {
            key: value for key, value in settings.values.items() if isinstance(value, str) and "${site." in value
        }
        update_dependent_defaults(settings)
        findings += _check_experiment(settings)
        findings += [_missing_site_value(key, settings) for key in missing_site_values(settings)]
        overrides = [*(override for found in implied.values() for override in found), *typed]
        overrides = _without_replaced(overrides) if self._replay else overrides
        run = resolve(settings, presets, self._interpolator, self._validator)
        return Composed(run, settings, overrides, before_site, findings)

    def _is_harmless_removal(self, override: Override, presets: Settings) -> bool:
        """Tell whether an override removes an absent key on purpose, as the null in `native.verl.KEY=null,1` does."""
        is_removal = override.value in (None, REMOVED) and override.key not in keys.FIELDS
        is_swept = override.is_swept and override.key.startswith("native.")
        is_recorded = self._replay is not None and override.where == self._replay.where and not override.is_group
        return is_removal and (is_swept or is_recorded or override.undoes_earlier) and not presets.has(override.key)

    def _apply(self, settings: Settings, layers: Sequence[Layer]) -> Settings:
        problems: list[Finding] = []
        for layer in layers:
            problems += [*unknown_keys(layer, GROUPS), *misplaced_keys(layer, settings, self._backends)]
            settings.apply(layer)
        if problems:
            raise RlrunError(*problems)
        return settings


def _drop_env_keys_of_other_backends(settings: Settings) -> None:
    """Remove the native keys that an env's file sets for other backends. It describes the env once for each."""
    own = f"native.{settings.get('backend.name')}."
    for key, origin in list(settings.origins.items()):
        if origin.group == "env" and key.startswith("native.") and not key.startswith(own):
            settings.remove(key)


def _has_several_nodes(presets: Settings, typed: Mapping[str, Any]) -> bool:
    nodes = str(typed.get("hardware.nodes", presets.get("hardware.nodes")))
    return nodes.isdecimal() and int(nodes) > 1


def _without_replaced(overrides: Sequence[Override]) -> list[Override]:
    """Drop the recorded overrides that later ones replace."""
    return [
        one
        for index, one in enumerate(overrides)
        if one.is_group
        or not any(
            replaces(later.key, one.key) and later.where != one.where and not later.is_group
            for later in overrides[index + 1 :]
        )
    ]


def _resolve_repeat(override: Override, presets: Settings) -> Override:
    if not isinstance(override.value, Repeat):
        return override
    first = presets.get(override.key)
    return replace(override, value=(first if isinstance(first, int) else 0) + override.value.number)


def _layer(rank: Rank, where: str, overrides: Iterable[Override]) -> Layer:
    values = [
        pair for override in overrides if not override.is_group for pair in keys.flatten(override.value, override.key)
    ]
    return Layer(rank, where, dict(values))


def _check_site_paths(settings: Settings, site: Layer, replaced: Iterable[str]) -> Iterator[Finding]:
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


def _overridden_options(layers: Sequence[Layer], presets: Settings, choices: Mapping[str, str]) -> dict[str, Any]:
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


def _check_experiment(settings: Settings) -> Iterator[Finding]:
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


def _unused_overlay(path: Path) -> Finding:
    message = f"{path} is never applied: an overlay is named after two options, joined by `_`, as in tiny_copy.yaml."
    return warning("stray-overlay", message)


def _missing_site_value(key: str, settings: Settings) -> Finding:
    fix = f"Set values.{key.removeprefix('site.')} in the site file (`rlrun init`), or add {key}=VALUE."
    return needs("missing-site-value", f"{key} is left for your site to fill in{settings.where(key)}. {fix}", key)
