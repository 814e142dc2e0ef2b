"""One point of a sweep becomes one Run. Files are read once for each combination of options."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrun.config import from_env, keys, secrets
from rlrun.config.catalog import GROUPS, Catalog
from rlrun.config.layers import REMOVED, Layer, Rank, Settings, unknown_keys
from rlrun.config.overrides import Override, spell
from rlrun.config.resolve import missing_site_values, resolve
from rlrun.config.schema import Run
from rlrun.config.site import Site
from rlrun.findings import Finding, RlrunError, did_you_mean, error, needs, note, warning


@dataclass(frozen=True)
class Composed:
    run: Run
    settings: Settings
    """The unresolved values, and where each came from."""
    overrides: Sequence[Override]
    """Those that were typed, after those that `--from-env` stood for."""
    before_site: Mapping[str, Any]
    """For each key that the site file set, the value that it replaced."""
    findings: Sequence[Finding]

    def unresolved(self) -> dict[str, Any]:
        """The whole config, with its interpolations as they were written."""
        whole = dict(keys.flatten(self.run.model_dump()))
        written = {key: value for key, value in self.settings.values.items() if "${" in str(value)}
        return keys.nest({key: written.get(key, value) for key, value in whole.items()})


class Composer:
    def __init__(self, catalog: Catalog, *, apply_variables: bool = False) -> None:
        self._catalog, self._apply_variables = catalog, apply_variables
        self._backends = catalog.options("backend")
        self.site = Site.load(self._backends, catalog.options("launcher"))
        self.findings = [*self.site.misspelt_models(catalog.options("model")), *map(_stray, catalog.stray_overlays())]
        """What there is to say of the files, whichever point is composed."""
        self._presets: dict[
            tuple[tuple[str, str], ...], tuple[Settings, dict[str, from_env.Variable]] | RlrunError
        ] = {}

    def compose(self, typed: Sequence[Override]) -> Composed:
        presets, variables = self._select(typed)
        findings = list(from_env.unused(variables, applied=self._apply_variables))
        if not self._apply_variables:
            return self._merge(presets, {}, typed, findings)

        typed_keys = {override.key for override in typed}
        implied = {}
        for name, variable in variables.items():
            overrides = from_env.as_overrides(name, variable, self._catalog)
            # One variable's overrides stand or fall together: `env=` also beats a variable's env file.
            if typed_keys.isdisjoint(override.key for override in overrides):
                implied[name] = overrides
            else:
                findings.append(note("variable-not-used", f"{name} is not used: the command line has the last word."))
        if not presets.has("from_env"):
            findings.append(note("variable-not-used", "--from-env changes nothing: these presets read no variables."))
        presets, _ = self._select([*(override for found in implied.values() for override in found), *typed])
        composed = self._merge(presets, implied, typed, findings)
        for name, variable in variables.items():
            if variable.read_as == "samples_per_update" and variable.key not in typed_keys:
                implied[name] = [from_env.minibatches(name, composed.run.algorithm.samples_per_step)]
                composed = self._merge(presets, implied, typed, findings)
        return composed

    def _select(self, overrides: Sequence[Override]) -> tuple[Settings, dict[str, from_env.Variable]]:
        """The files' settings for these options, and the script variables that they declare."""
        choices = tuple((override.key, override.value) for override in overrides if override.is_group)
        presets, variables = self._read(choices)
        typed = {override.key: override.value for override in overrides}
        nodes = str(typed.get("hardware.nodes", presets.get("hardware.nodes")))
        if nodes.isdecimal() and int(nodes) > 1 and "launcher" not in typed and presets.get("launcher.name") == "local":
            return self._read((*choices, ("launcher", "slurm")))
        return presets, variables

    def _read(self, choices: tuple[tuple[str, str], ...]) -> tuple[Settings, dict[str, from_env.Variable]]:
        if choices not in self._presets:
            try:
                layers = self._catalog.layers(dict(choices))
                presets = self._applied(Settings(), layers)
                presets.outvoted = _outvoted(layers, presets, dict(choices))
                _keep_one_spelling_of_the_env(presets)
                self._presets[choices] = presets, from_env.declared_and_set(presets)
            except RlrunError as problem:
                self._presets[choices] = problem
        if isinstance(selected := self._presets[choices], RlrunError):
            raise RlrunError(*selected.findings)
        return selected

    def _merge(
        self,
        presets: Settings,
        implied: Mapping[str, Sequence[Override]],
        typed: Sequence[Override],
        findings: Sequence[Finding],
    ) -> Composed:
        above_site = [_layer(Rank.ENVIRONMENT, f"from ${name}", found) for name, found in implied.items()]
        above_site.append(_layer(Rank.COMMAND_LINE, "on the command line", typed))
        settings = self._applied(presets.copy(), above_site)
        site = self.site.layer(settings)
        before_site = {
            key: settings.get(key) for key in site.values if not any(key in layer.values for layer in above_site)
        }
        findings = [*findings, *_site_surprises(settings, site, before_site)]
        for key in before_site:
            settings.values[key], settings.origins[key] = site.values[key], site
        # A value that is built from the site's is the same experiment on every site.
        before_site |= {
            key: value for key, value in settings.values.items() if isinstance(value, str) and "${site." in value
        }
        findings += _experiment_surprises(settings)
        findings += [_unfilled(key, settings) for key in missing_site_values(settings)]
        overrides = [*(override for found in implied.values() for override in found), *typed]
        return Composed(resolve(settings, presets), settings, overrides, before_site, findings)

    def _applied(self, settings: Settings, layers: Sequence[Layer]) -> Settings:
        problems: list[Finding] = []
        for layer in layers:
            problems += [*unknown_keys(layer, GROUPS), *self._misplaced(layer, settings)]
            settings.apply(layer)
        if problems:
            raise RlrunError(*problems)
        return settings

    def _misplaced(self, layer: Layer, below: Settings) -> Iterator[Finding]:
        """Keys that exist, but cannot be set like this."""
        where = f" ({layer.where})"
        for key, value in layer.values.items():
            section, _, rest = key.partition(".")
            if value is not REMOVED and (leak := secrets.refusal(key, value, where)):
                yield leak
            elif (
                key in ("backend.name", "launcher.name")
                and layer.group != section
                and below.get(key) not in (None, value)
            ):
                message = f"{key} cannot be set{where}: its option's other settings would be missed."
                choice = (
                    f"{section}={value}"
                    if layer.rank > Rank.USER
                    else f"`- override /{section}: {value}` in `defaults`"
                )
                yield error("not-a-value", f"{message} Choose it with {choice}.", key)
            elif section == "site" and layer.rank > Rank.USER and key not in below.values:
                hint = did_you_mean(key, [known for known in below.values if known.startswith("site.")])
                yield error("unknown-key", f"{key} is not a value that these presets read{where}.{hint}", key)
            elif section == "from_env" and layer.rank > Rank.USER:
                yield error("not-a-value", f"{key} can only be set in a file. Did you mean --from-env?", key)
            elif section == "native" and rest and (backend := rest.partition(".")[0]) not in self._backends:
                hint = did_you_mean(backend, self._backends) or f" The backends are {', '.join(self._backends)}."
                yield error("unknown-key", f"{key}{where} is for {backend}, which is not a backend.{hint}", key)
            elif (
                (value is REMOVED or (value is None and layer.rank > Rank.USER))
                and key not in keys.FIELDS
                and keys.is_known(key)
                and not below.has(key)
            ):
                hint = did_you_mean(key, below.values, "~")
                yield error("unknown-key", f"~{key} removes nothing: no preset sets it.{hint}", key)


def _site_surprises(settings: Settings, site: Layer, replaced: Iterable[str]) -> Iterator[Finding]:
    """A file that changes a model's weights but inherits its name would get the parent's weights back."""
    named_by = settings.origins.get("model.name")
    if named_by is None or named_by.rank != Rank.PACKAGED or not named_by.group:
        return
    for key in replaced:
        if key.startswith("model.") and settings.get(key) and settings.origins[key].rank == Rank.USER:
            message = (
                f"{key} is {spell(settings.get(key))}{settings.where(key)}, but the site file replaces it with "
                f"{spell(site.values[key])}, as the model is named {settings.get('model.name')}. "
                "If it is another model, set model.name in that file too."
            )
            yield warning("site-replaces-path", message, key, "model.name")


def _keep_one_spelling_of_the_env(settings: Settings) -> None:
    """An env's file spells that env in each framework's native keys, so dropping the others loses nothing."""
    own = f"native.{settings.get('backend.name')}."
    for key, origin in list(settings.origins.items()):
        if origin.group == "env" and key.startswith("native.") and not key.startswith(own):
            settings.remove(key)


def _outvoted(layers: Sequence[Layer], presets: Settings, choices: Mapping[str, str]) -> dict[str, Any]:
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


def _experiment_surprises(settings: Settings) -> Iterator[Finding]:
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
        fix = " ".join(f"{key}={spell(value)}" for key, value in lost.items())
        message = f"The experiment overrides a part of the options that you chose. To have all of them, add {fix}."
        yield warning("experiment-overrides-option", message, *lost)


def _stray(path: Path) -> Finding:
    message = f"{path} is never applied: an overlay is named after two options, joined by `_`, as in tiny_copy.yaml."
    return warning("stray-overlay", message)


def _unfilled(key: str, settings: Settings) -> Finding:
    fix = f"Set values.{key.removeprefix('site.')} in the site file (`rlrun init`), or add {key}=VALUE."
    return needs("missing-site-value", f"{key} is left for your site to fill in{settings.where(key)}. {fix}", key)


def _layer(rank: Rank, where: str, overrides: Iterable[Override]) -> Layer:
    values = [
        pair for override in overrides if not override.is_group for pair in keys.flatten(override.value, override.key)
    ]
    return Layer(rank, where, dict(values))
