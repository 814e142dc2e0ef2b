"""Settings as layers of dotted keys, and where each value came from."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlrun.config import keys, secrets
from rlrun.config.gpus import GPUS
from rlrun.config.schema.env import GYM_REWARD, INHERITED, is_gym
from rlrun.findings import Finding, did_you_mean, error

REMOVED = object()
"""The value of `~key`."""

_CONFLICTING_KEYS = {"run.steps": "run.epochs", "run.epochs": "run.steps"}
_USUAL_TURNS = 8
_LORA_DEFAULTS = ("optim.lr", "model.lora.alpha")


class Rank(enum.IntEnum):
    """A layer's precedence. A higher rank wins."""

    PACKAGED = enum.auto()
    USER = enum.auto()
    SITE = enum.auto()
    ENVIRONMENT = enum.auto()
    COMMAND_LINE = enum.auto()


@dataclass(frozen=True, eq=False)
class Layer:
    """The values from one source: a config file, the site file, a variable or the command line."""

    rank: Rank
    where: str
    """Completes a sentence, as in "on the command line"."""
    values: Mapping[str, Any]
    group: str = ""
    """The config group of the file that this is."""
    base: Path = Path()
    """What relative paths in it start from."""
    left_behind: Mapping[str, Any] = field(default_factory=dict)
    """The `backend.*` values that were dropped from it, because another backend was chosen."""

    @property
    def backend_keys(self) -> list[str]:
        return [] if self.group in ("backend", "") else [key for key in self.values if key.startswith("backend.")]

    def without_backend_keys(self) -> Layer:
        """Drop an experiment's entry point, version and variables, which were written for another backend."""
        dropped = self.backend_keys
        values = {key: value for key, value in self.values.items() if key not in dropped}
        return replace(self, values=values, left_behind={key: self.values[key] for key in dropped})


@dataclass
class Settings:
    """Merged, unresolved values, each with the layer that set it."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Layer] = field(default_factory=dict)
    left_behind: dict[str, Any] = field(default_factory=dict)
    overridden: dict[str, Any] = field(default_factory=dict)
    """The values that the user's options set in their own sections, and that an experiment overrides."""
    files: Sequence[Layer] = ()
    """The config files that these began from."""

    def copy(self) -> Settings:
        return Settings(dict(self.values), dict(self.origins), dict(self.left_behind), self.overridden, self.files)

    def get(self, key: str) -> Any:
        return self.values.get(key, keys.DEFAULTS.get(key))

    def has(self, key: str) -> bool:
        return bool(self._at_or_under(key))

    def where(self, key: str) -> str:
        """Return a parenthesis, with its leading space, that says where a key was set."""
        return f" ({self.origins[key].where})" if key in self.origins else ""

    def apply(self, layer: Layer) -> None:
        self.left_behind |= layer.left_behind
        for key, value in layer.values.items():
            # Free-form keys have no null: it removes what an earlier layer set.
            if value is REMOVED or (value is None and key not in keys.FIELDS):
                self._bequeath(key)
                self.remove(key)
                continue
            if key in keys.MAPPINGS:
                self.remove(key)
            elif (mapping := keys.mapping_of(key)) and mapping in self.values:
                del self.values[mapping], self.origins[mapping]
            self.values[key], self.origins[key] = value, layer
            conflicting = _CONFLICTING_KEYS.get(key)
            if conflicting and value is not None and conflicting not in layer.values:
                self.remove(conflicting)

    def remove(self, key: str) -> None:
        for name in self._at_or_under(key):
            del self.values[name], self.origins[name]

    def _bequeath(self, removed: str) -> None:
        """Leave a training set's keys to the held-out set of its name, which must go on measuring the same."""
        section, _, name = removed.rpartition(".")
        if section == "env.train_data" and self.has(f"env.eval_data.{name}"):
            for key in INHERITED:
                own, heir = f"{removed}.{key}", f"env.eval_data.{name}.{key}"
                if own in self.values and heir not in self.values:
                    self.values[heir], self.origins[heir] = self.values[own], self.origins[own]

    def _at_or_under(self, key: str) -> list[str]:
        if key in keys.FIELDS and key in self.values:  # `apply` never leaves keys under one that has a value.
            return [key]
        if key in keys.FIELDS and key not in keys.MAPPINGS:
            return []
        under = f"{key}."
        return [name for name in self.values if name == key or name.startswith(under)]


def replaces(later: str, earlier: str) -> bool:
    """Tell whether an override of the key `later` cancels an override of the key `earlier`."""
    return later in (earlier, _CONFLICTING_KEYS.get(earlier)) or earlier.startswith(f"{later}.")


def unknown_keys(layer: Layer, groups: Iterable[str]) -> Iterator[Finding]:
    """Report a layer's unknown keys. Each layer is checked, so a typo is found even if a later one hides it."""
    for key, value in layer.values.items():
        if keys.is_known(key) or (keys.is_section(key) and value is REMOVED):
            continue
        unwrapped = key.removeprefix(f"{layer.group}.")
        if key in groups and layer.rank <= Rank.USER:
            fix = f"A file chooses an option under `defaults:`, with `- override /{key}: {value}`."
            yield error("not-a-value", f"{key} is a group, not a value ({layer.where}). {fix}", key)
        elif keys.is_section(key):
            example = next((known for known in keys.FIELDS if known.startswith(f"{key}.")), f"{key}.KEY")
            fix = f"Set the keys in it, such as {example}."
            yield error("not-a-value", f"{key} is a section, not a value ({layer.where}). {fix}", key)
        elif key.startswith(("hydra.sweeper.", "hydra.mode")):
            fix = "A file with Hydra's sweep goes in conf/sweep/, and runs as sweep=NAME."
            yield error("unknown-key", f"{key} is not a key ({layer.where}). {fix}", key)
        elif layer.group and keys.is_known(unwrapped):
            fix = f"To set {unwrapped} from there, start the file with `# @package _global_`."
            yield error("unknown-key", f"{key} is not a key ({layer.where}). {fix}", key)
        else:
            yield error("unknown-key", f"{key} is not a key ({layer.where}).{keys.suggest_key(key, groups)}", key)


def misplaced_keys(layer: Layer, below: Settings, backends: Sequence[str]) -> Iterator[Finding]:
    """Report the keys that exist, but that this layer cannot set."""
    where = f" ({layer.where})"
    for key, value in layer.values.items():
        section, _, rest = key.partition(".")
        backend = rest.partition(".")[0]
        names_an_option = key in ("backend.name", "launcher.name") and layer.group != section
        is_removal = value is REMOVED or (
            value is None and layer.rank > Rank.USER and keys.like(key) in (key, *keys.DATA)
        )
        if value is not REMOVED and (leak := secrets.refusal(key, value, where)):
            yield leak
        elif names_an_option and below.get(key) not in (None, value):
            message = f"{key} cannot be set{where}: its option's other settings would be missed."
            choice = (
                f"{section}={value}" if layer.rank > Rank.USER else f"`- override /{section}: {value}` in `defaults`"
            )
            yield error("not-a-value", f"{message} Choose it with {choice}.", key)
        elif section == "site" and layer.rank > Rank.USER and key not in below.values:
            hint = did_you_mean(key, [known for known in below.values if known.startswith("site.")])
            yield error("unknown-key", f"{key} is not a value that these presets read{where}.{hint}", key)
        elif section == "from_env" and layer.rank > Rank.USER:
            yield error("not-a-value", f"{key} can only be set in a file. Did you mean --from-env?", key)
        elif section == "native" and rest and backend not in backends:
            hint = did_you_mean(backend, backends) or f" The backends are {', '.join(backends)}."
            yield error("unknown-key", f"{key}{where} is for {backend}, which is not a backend.{hint}", key)
        elif is_removal and key not in keys.FIELDS and keys.is_known(key) and not below.has(key):
            hint = did_you_mean(key, (known.removesuffix(".data") for known in below.values), "~")
            yield error("unknown-key", f"~{key} removes nothing: no preset sets it.{hint}", key)


def update_dependent_defaults(settings: Settings) -> None:
    """Update the defaults that depend on another key: LoRA's on its rank, and a GPU's memory on its kind."""
    if str(settings.get("model.lora.rank")) == "0":
        for key in _LORA_DEFAULTS:
            if key in settings.origins and is_preset_for_lora(settings.origins[key]):
                settings.remove(key)
    _imply_reward(settings)
    _imply_episodes(settings)
    gpu, key = settings.get("hardware.gpu"), "hardware.gpu_memory_gib"
    origin = settings.origins.get(key)
    if gpu and (origin is None or origin.values.get("hardware.gpu", gpu) != gpu):
        settings.remove(key)
        if kind := GPUS.get(str(gpu).lower()):
            settings.values[key], settings.origins[key] = kind.memory_gib, settings.origins["hardware.gpu"]


def _imply_reward(settings: Settings) -> None:
    """Ask for no `env.reward` where the data brings its own."""
    origin, is_missing = settings.origins.get("env.reward"), settings.get("env.reward") == "???"
    if is_gym(settings.get("env.train_data")) and origin and (is_missing or origin.rank == Rank.PACKAGED):
        settings.values["env.reward"], settings.origins["env.reward"] = GYM_REWARD, settings.origins["env.train_data"]
    elif is_missing and any(keys.mapping_of(key) == "env.train_data" for key in settings.values):
        settings.values["env.reward"] = None


def _imply_episodes(settings: Settings) -> None:
    """Give an env with an interaction or tools its turns, and ask for no reward or data that it brings itself."""
    values, origins = settings.values, settings.origins
    given = [key for key, value in values.items() if key.endswith(("interaction", "tools")) and value]
    if not (key := next((key for key in given if keys.like(key) in keys.AGENTS), None)):
        return
    origin, reward = origins[key], origins.get("env.reward")
    implied: dict[str, object] = {} if "rollout.max_turns" in values else {"rollout.max_turns": _USUAL_TURNS}
    is_outranked = "env.interaction" in given and reward and reward.rank == Rank.PACKAGED
    if is_outranked or values.get("env.reward") == "???":
        implied["env.reward"] = None
    if values.get("env.train_data") == "???" and ("env.reward" in implied or not values.get("env.reward")):
        implied["env.train_data"] = "seeds"
    values |= implied
    origins |= dict.fromkeys(implied, origin)


def is_preset_for_lora(layer: Layer) -> bool:
    return layer.rank == Rank.PACKAGED and bool(layer.values.get("model.lora.rank"))
