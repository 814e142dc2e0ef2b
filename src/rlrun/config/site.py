"""The site file: what belongs to a cluster and not to an experiment."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlrun.config import keys, secrets, validation
from rlrun.config.layers import Layer, Rank, Settings
from rlrun.config.types import Positive, Section, Text, Texts, Variables
from rlrun.config.yaml_file import read_yaml
from rlrun.findings import Finding, RlrunError, did_you_mean, error, warning

_SEARCH_PATH = "backend.variables.PYTHONPATH"
TEMPLATE = Path(__file__).with_name("site_template.yaml")


class DataPaths(Section):
    """One env's files, in a framework's layout."""

    train_data: Text | None = None
    eval_data: Text | None = None


class Install(Section):
    """Where a framework is installed."""

    python: Text | None = None
    checkout: Text | None = None
    variables: Variables = {}
    container: Text | None = None
    container_runtime: Text | None = None
    mounts: Texts | None = None


class Installs(Install):
    """A backend's default install, its installs by version, and its data by env."""

    versions: dict[Text, Install] = {}
    data: dict[Text, DataPaths] = {}


class ModelPaths(Section):
    """Where one model is stored, in each format."""

    path: Text | None = None
    megatron_checkpoint: Text | None = None
    tokenizer: Text | None = None


class SiteRun(Section):
    """The `run` keys that a site may set."""

    root: Text | None = None
    secrets: Texts | None = None


class Limits(Section):
    """What a command may ask for without `--yes`."""

    gpu_hours: Positive | None = None


class SiteContent(Section):
    """The schema of the site file."""

    offline: bool = False
    run: SiteRun = SiteRun()
    launchers: dict[Text, dict[str, Any]] = {}
    wandb: dict[str, Any] = {}
    limits: Limits = Limits()
    backends: dict[Text, Installs] = {}
    models: dict[Text, ModelPaths] = {}
    values: dict[Text, Text] = {}


def site_path() -> Path:
    if named := os.environ.get("RLRUN_SITE"):
        return Path(os.path.expanduser(named)).absolute()
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config").absolute() / "rlrun" / "site.yaml"


def write_template() -> Path:
    path = site_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(TEMPLATE.read_bytes())
    except OSError as problem:
        reason = "it exists, and is left as it is" if path.is_file() else problem.strerror
        message = f"{path} was not written: {reason}. RLRUN_SITE can name another file."
        raise RlrunError(error("site-not-written", message)) from problem
    return path


@dataclass(frozen=True)
class Site:
    """A validated site file, which is empty if there is none."""

    path: Path
    content: SiteContent

    @classmethod
    def load(cls, backends: Sequence[str], launchers: Sequence[str]) -> Site:
        path = site_path()
        if not os.path.lexists(path):
            if os.environ.get("RLRUN_SITE"):
                message = f"RLRUN_SITE names {path}, which does not exist. `rlrun init` writes it."
                raise RlrunError(error("no-site-file", message))
            return cls(path, SiteContent.model_construct())
        data, where = _without_nulls(read_yaml(path).content), f" (in {path})"
        if problems := list(_unsafe_values(data, where)):
            raise RlrunError(*problems)
        try:
            content = SiteContent.model_validate(data)
        except ValidationError as problem:
            found = validation.describe(problem, where=lambda _: where, siblings=_siblings)
            raise RlrunError(*found) from problem
        unknown = [
            *_unknown_names("backend", content.backends, backends, where),
            *_unknown_names("launcher", content.launchers, launchers, where),
            *_unknown_keys("wandb", "wandb", content.wandb, where),
        ]
        for name, options in content.launchers.items():
            unknown += _unknown_keys(f"launchers.{name}", "launcher", options, where)
        if unknown:
            raise RlrunError(*unknown)
        return cls(path, content)

    def misspelt_models(self, options: Sequence[str]) -> Iterator[Finding]:
        """Warn of entries that nearly match a model. Any other may be for a config folder that is not in use."""
        for name in self.content.models.keys() - options:
            digits = re.findall(r"\d+", name)  # Another size is another model.
            alike = [option for option in options if re.findall(r"\d+", option) == digits]
            if nearest := difflib.get_close_matches(name, alike, n=1, cutoff=0.9):
                message = f"models.{name} (in {self.path}) names no model. Did you mean {nearest[0]}?"
                yield warning("unknown-site-model", message)

    def layer(self, settings: Settings) -> Layer:
        """Return the site's values for this model, this env and this version of this backend."""
        model, env, backend, version = (
            str(settings.get(key)) for key in ("model.name", "env.name", "backend.name", "backend.version")
        )
        parts: list[tuple[str, Section | None]] = [("run", self.content.run), ("model", self.content.models.get(model))]
        if installs := self.content.backends.get(backend):
            parts += [
                ("backend", installs),
                ("backend", installs.versions.get(version)),
                ("env", installs.data.get(env)),
            ]
        values: dict[str, Any] = {
            f"site.{name}": value for name, value in self.content.values.items() if f"site.{name}" in settings.values
        }
        if self.content.offline:  # Otherwise each load of a cached model first waits for the hub to time out.
            values["backend.variables.HF_HUB_OFFLINE"] = "1"
        for section, part in parts:
            if part is not None and part.model_fields_set:
                values.update(keys.flatten(part.model_dump(exclude_none=True, exclude={"versions", "data"}), section))
        values.update(keys.flatten(self.content.launchers.get(settings.get("launcher.name"), {}), "launcher"))
        values.update(keys.flatten(self.content.wandb, "wandb"))
        named = settings.get("run.secrets")
        if "run.secrets" in values and isinstance(named, list | str):
            values["run.secrets"] += [named] if isinstance(named, str) else named
        for key in keys.DATA:
            if key in values and key not in settings.values and settings.has(key):
                del values[key]  # The site's one file cannot stand for named sets.
        path = settings.origins.get("model.path")
        if path and path.rank > Rank.SITE and settings.get("model.path"):
            values.pop("model.megatron_checkpoint", None)  # It is a conversion of other weights than those typed.
        checkout = settings.origins.get("backend.checkout")
        if checkout and checkout.group != "backend" and settings.get("backend.checkout"):
            values.pop("backend.checkout", None)  # An experiment's own fork is a part of what it trains.
        # A search path grows: the presets' entries are still needed.
        if _SEARCH_PATH in values and (presets_path := settings.get(_SEARCH_PATH)):
            values[_SEARCH_PATH] = f"{presets_path}{os.pathsep}{values[_SEARCH_PATH]}"
        return Layer(Rank.SITE, f"in {self.path}", values, base=self.path.parent)


def _unknown_names(group: str, given: Iterable[str], options: Sequence[str], where: str) -> Iterator[Finding]:
    for name in given:
        if name not in options:
            hint = did_you_mean(name, options) or f" The {group}s are {', '.join(options)}."
            yield error("unknown-key", f"{group}s.{name} is not a {group}{where}.{hint}")


def _unknown_keys(heading: str, section: str, given: Iterable[str], where: str) -> Iterator[Finding]:
    """Check the names under a heading that holds a section of the Run. Values are checked when they are used."""
    every = (key.partition(".") for key in (*keys.FIELDS, *keys.OPEN_SECTIONS))
    names = [name for start, _, name in every if start == section and name != "name"]
    for name in given:
        if name not in names:
            hint = did_you_mean(name, names, f"{heading}.") or f" The keys there are {', '.join(names)}."
            yield error("unknown-key", f"{heading}.{name} is not a key{where}.{hint}", f"{heading}.{name}")


def _without_nulls(value: Any) -> Any:
    """Drop nulls at any depth. A heading whose lines are still commented out reads as null."""
    if not isinstance(value, Mapping):
        return value
    return {str(name): _without_nulls(inner) for name, inner in value.items() if inner is not None}


def _unsafe_values(data: Mapping[str, Any], where: str) -> Iterator[Finding]:
    for key, value in keys.flatten(data):
        is_shell = re.fullmatch(r"launchers\.[^.]+\.setup", key)
        if leak := secrets.refusal("launcher.setup" if is_shell else key, value, where):
            yield leak
        elif is_shell:
            continue
        elif isinstance(value, str) and value.startswith("$") and not value.startswith("${"):
            name, slash, rest = value[1:].partition("/")
            fix = f"Write ${{oc.env:{name}}}{slash}{rest}"
            yield error("bad-value", f"{key} is {value}{where}, but no shell reads this file. {fix}", key)


def _siblings(key: str) -> list[str]:
    sections: dict[str, type[Section]] = {
        r"run\.": SiteRun,
        r"limits\.": Limits,
        r"backends\.\w+\.data\.": DataPaths,
        r"backends\.": Installs,
        r"models\.": ModelPaths,
    }
    section = next((section for start, section in sections.items() if re.match(start, key)), SiteContent)
    return list(section.model_fields)
