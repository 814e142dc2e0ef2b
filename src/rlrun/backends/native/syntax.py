"""Writing and parsing native keys on a command line: argparse's flags, Hydra's overrides and OmegaConf's dot list."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlrun.backends.base import Argument, Setting
from rlrun.backends.native.table import Key, KeyTable
from rlrun.config.overrides import format_value, literal
from rlrun.config.types import NativeScalar, NativeValue
from rlrun.findings import Finding, error

UNKNOWN = re.compile(r"\0(\d+)\0")
"""Inside a script's text, a part whose value is not known. No argument can hold a NUL, so no user's text matches."""

CONFIG_FLAGS = ("config-path", "config-name")
"""Hydra's flags that choose another config file. They are native keys too."""
NULL_KEYS = "null_keys"
"""The native key that lists those to write as null, since a null in rlrun's own config removes a key."""
_STAND_IN = re.compile(r"rlrununknown(\d+)x")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
_HYDRAS_FLAGS = {"-cn": "--config-name", "-cp": "--config-path", "-cd": "--config-dir"}
_YAML_WORDS = {"true", "false", "null", "yes", "no", "on", "off"}
_shared_argument = lru_cache(maxsize=4096)(Argument)
"""The points of a sweep have most of their arguments in common. Copies would be half of its memory."""


class NativeArg(NamedTuple):
    """One argument of a script's command."""

    name: str
    value: Any
    at: int
    """Which word of the command it starts at."""


class BadArgumentError(Exception):
    """A word that the framework's parser would refuse. The arguments are its position, and the reason as a clause."""


class Syntax(ABC):
    """How a framework reads its command line."""

    has_null = False

    def write(self, settings: Iterable[Setting], table: KeyTable) -> list[Argument]:
        return [self.argument(one, table) for one in settings if one.value is not None and not self.omits(one.value)]

    @abstractmethod
    def argument(self, setting: Setting, table: KeyTable) -> Argument:
        """Write one setting. Where the syntax has a null, None is written as that."""

    @abstractmethod
    def parse(self, words: Sequence[str], table: KeyTable) -> list[NativeArg]:
        """Read a script's words as the framework's parser would, with any repeats."""

    def nulls(self, native: Mapping[str, NativeValue]) -> list[str]:
        """List the keys that a run's native keys set to null."""
        return []

    def config_choice(self, native: Mapping[str, Any]) -> tuple[str | None, ...]:
        """Return what in native keys decides which keys there are: the two config flags, then any config groups."""
        return None, None

    def omits(self, value: NativeValue) -> bool:
        """Tell whether a value only leaves its key out of the command."""
        return False

    def objection(self, key: Key, value: NativeValue) -> str | None:
        """Say what a key takes, if the framework would not read that from `value`."""
        return key.objection(value)

    def check_name(self, prefix: str, name: str) -> Finding | None:
        """Refuse a name that no key can have."""
        return None

    def can_write(self, name: str) -> bool:
        """Tell whether a fork could have a key of this name."""
        return True

    def usual_spelling(self, name: str) -> str:
        return name

    def as_written(self, name: str) -> str:
        """Return a key as a script has it."""
        return name


class Flags(Syntax):
    """argparse's flags: true is a bare flag, false is none, and a list is several words."""

    def argument(self, setting: Setting, table: KeyTable) -> Argument:
        name, value, keys = setting
        if isinstance(value, list):
            return _shared_argument(_flag(name, value), keys)
        return _scalar_flag(name, value, keys)

    def parse(self, words: Sequence[str], table: KeyTable) -> list[NativeArg]:
        found: list[tuple[str, list[str], int]] = []
        for at, word in enumerate(words):
            if flag := re.fullmatch(r"--([^\s=]+)(?:=(.*))?", word, re.DOTALL):
                found.append((flag[1], [] if flag[2] is None else [flag[2]], at))
            elif found:
                found[-1][1].append(word)
            else:
                raise BadArgumentError(at, "belongs to no flag")
        args = []
        for name, texts, at in found:
            types = (table.find(name) or Key()).types
            if not texts and types in (("str",), ("json",), ("int",), ("float",)):
                texts.append("")  # Bash drops an empty word that is not quoted. The flag is no switch for that.
            is_text = types[0] in ("str", "json")
            values = [text if is_text else _number_or_text(text) for text in texts]
            args.append(NativeArg(name, _flag_value(values), at))
        return args

    def omits(self, value: NativeValue) -> bool:
        return value is False

    def objection(self, key: Key, value: NativeValue) -> str | None:
        if value is False or key.types == ("any",):
            return None
        kind = key.types[0]
        if kind == "bool" or value is True:
            return key._replace(types=(kind,)).objection(value)
        words = [str(item) for item in (value if isinstance(value, list) else [value])]
        if len(words) > 1 and len(key.types) == 1:
            return "one value"
        if len(words) > 1 and kind == "str" and any(word.startswith("-") for word in words):
            return "no item that starts with a dash"
        # argparse converts each word by the flag's type, whatever the word was written from.
        item = key._replace(types=(kind,))
        if not words:
            return item.objection(True)
        return next(filter(None, (item.objection(_converted(word, kind)) for word in words)), None)

    def check_name(self, prefix: str, name: str) -> Finding | None:
        flag, dot, inner = name.partition(".")
        if not dot:
            return None
        key = prefix + flag
        message = f"""{key} takes text, not a mapping. For JSON, quote it: {key}='{{"{inner}": ...}}'"""
        return error("bad-value", message, prefix + name)

    def can_write(self, name: str) -> bool:
        return not name.startswith("-")

    def usual_spelling(self, name: str) -> str:
        return name.lstrip("-").lower().replace("_", "-")

    def as_written(self, name: str) -> str:
        return f"--{name}"


class _KeyValues(Syntax):
    """Words of the form KEY=VALUE."""

    has_null = True

    @abstractmethod
    def _read_value(self, text: str) -> Any: ...

    def write(self, settings: Iterable[Setting], table: KeyTable) -> list[Argument]:
        arguments = []
        for setting in settings:
            if setting.name == NULL_KEYS and setting.value is not None:
                nulls = (Setting(name, None, setting.keys) for name in self.nulls({NULL_KEYS: setting.value}))
                arguments += [self.argument(null, table) for null in nulls]
            elif setting.value is not None:
                arguments.append(self.argument(setting, table))
        return arguments

    def nulls(self, native: Mapping[str, NativeValue]) -> list[str]:
        names = native.get(NULL_KEYS, [])
        return list(map(str, names)) if isinstance(names, list) else [str(names)]

    def parse(self, words: Sequence[str], table: KeyTable) -> list[NativeArg]:
        """Read the words. A mapping becomes dotted keys, and Hydra's own flags keep their dashes."""
        args: list[NativeArg] = []
        remaining = enumerate(words)
        for at, word in remaining:
            name, equals, text = word.partition("=")
            name = _HYDRAS_FLAGS.get(name, name)
            if name in _HYDRAS_FLAGS.values():
                args.append(NativeArg(name, text if equals else next(remaining, (at, ""))[1], at))
            elif name.startswith("~"):
                raise BadArgumentError(at, "deletes a key from the config, which a native key cannot do")
            elif name in ("-m", "--multirun"):
                raise BadArgumentError(at, "starts Hydra's own sweep. Import one point, and sweep it with `train -m`")
            elif not equals or not re.fullmatch(r"\+{0,2}[\w./@$:-]+", name) or name.startswith("-"):
                raise BadArgumentError(at, "is not KEY=VALUE, so the framework's parser would refuse it")
            else:
                try:
                    value = _with_unknowns(self._read_value(UNKNOWN.sub(r"rlrununknown\1x", text)))
                except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, RecursionError) as problem:
                    reason = f"gives {name} a value that the framework's parser would refuse"
                    raise BadArgumentError(at, f"{reason}. Put it in two kinds of quotes") from problem
                args += (NativeArg(key, inner, at) for key, inner in flattened(name.lstrip("+"), value))
        return args


class HydraOverrides(_KeyValues):
    """Hydra's override grammar."""

    def write(self, settings: Iterable[Setting], table: KeyTable) -> list[Argument]:
        # Hydra takes no flag between two overrides.
        return sorted(super().write(settings, table), key=lambda argument: not argument.words[0].startswith("--"))

    def config_choice(self, native: Mapping[str, Any]) -> tuple[str | None, ...]:
        flags = (str(native[name]) if name in native else None for name in CONFIG_FLAGS)
        top = {name: value for name, value in native.items() if "." not in name and isinstance(value, str)}
        others = top.keys() - {*CONFIG_FLAGS, NULL_KEYS, "model_engine"}
        return *flags, *(f"{name}={top[name]}" for name in sorted(others) if re.fullmatch(r"[\w-]+", top[name]))

    def argument(self, setting: Setting, table: KeyTable) -> Argument:
        if setting.name in CONFIG_FLAGS:
            return Argument((f"--{setting.name}={setting.value}",), setting.keys)
        # `++` adds a key to Hydra's config, and also overrides one that a fork has added.
        prefix = "" if table.is_in_config(setting.name) else "++"
        return _shared_argument((f"{prefix}{setting.name}={format_value(literal(setting.value))}",), setting.keys)

    def _read_value(self, text: str) -> Any:
        return _hydra_value(text)


class DotList(_KeyValues):
    """OmegaConf's dot list, in which each value is YAML."""

    def argument(self, setting: Setting, table: KeyTable) -> Argument:
        return _shared_argument((f"{setting.name}={_as_yaml(literal(setting.value))}",), setting.keys)

    def _read_value(self, text: str) -> Any:
        return _yaml_value(text)


@lru_cache(maxsize=4096, typed=True)  # 1, 1.0 and True are equal, but are written differently.
def _scalar_flag(name: str, value: NativeValue, keys: tuple[str, ...]) -> Argument:
    return Argument(_flag(name, value), keys)


def _flag(name: str, value: NativeValue) -> tuple[str, ...]:
    if value is True:
        return (f"--{name}",)
    if isinstance(value, list) and len(value) != 1:
        return f"--{name}", *map(str, value)
    word = str(value[0] if isinstance(value, list) else value)
    # argparse would take a value that starts with a dash for another flag.
    return (f"--{name}={word}",) if word.startswith("-") else (f"--{name}", word)


def _flag_value(values: Sequence[NativeScalar]) -> NativeValue:
    if not values:
        return True
    return values[0] if len(values) == 1 else list(values)


def _converted(word: str, kind: str) -> NativeScalar:
    with suppress(ValueError):
        if kind == "int":
            return int(word)
        if kind == "float":
            return float(word)
    return word


def _as_yaml(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_yaml, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[A-Za-z/][\w/.-]*", value, re.ASCII) and value.lower() not in _YAML_WORDS:
        return value
    # JSON is YAML, but for its surrogate pairs and for some characters that YAML refuses or takes for line ends.
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)


def _number_or_text(text: str) -> int | float | str:
    if not _NUMBER.fullmatch(text) or len(text) > 30 or re.match(r"0\d", text):
        return text
    return int(text) if text.lstrip("+-").isdigit() else float(text)


@cache
def _hydra() -> OverridesParser:
    return OverridesParser.create()


@cache
def _hydra_value(text: str) -> Any:
    override = _hydra().parse_override(f"key={text}")
    if override.is_sweep_override():
        raise ValueError
    return override.value()


@cache
def _yaml_value(text: str) -> Any:
    config = OmegaConf.to_container(OmegaConf.from_dotlist([f"key={text}"]))
    assert isinstance(config, dict)
    return config["key"]


def flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Turn nested mappings into dotted keys."""
    if isinstance(value, dict) and value:
        for inner, item in value.items():
            yield from flattened(f"{name}.{inner}" if name else str(inner), item)
    else:
        yield name, value


def _with_unknowns(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_unknowns(item) for item in value]
    if isinstance(value, dict):
        return {name: _with_unknowns(item) for name, item in value.items()}
    if isinstance(value, bytes) or (isinstance(value, str) and "\0" in value):
        raise ValueError
    return _STAND_IN.sub("\0\\1\0", value) if isinstance(value, str) else value


def resolve_references(args: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    """Replace a reference such as `${trainer.project_name}` by what it names. In another config it means nothing."""
    reference = re.compile(r"(?<!\\)\$\{([\w.]+)\}")

    def resolved(value: Any) -> Any:
        known = {**defaults, **args}
        only = reference.fullmatch(value)
        if only and only[1] in known:
            return known[only[1]]
        return reference.sub(lambda match: str(known.get(match[1], match[0])), value) if len(value) < 4096 else value

    for _ in range(4):
        args |= {name: resolved(value) for name, value in args.items() if isinstance(value, str) and "${" in value}


def followed_defaults(table: KeyTable, args: Mapping[str, Any]) -> dict[str, Any]:
    """Work out the defaults that follow other keys, for these arguments. One that needs more than those is left out."""
    plain = {
        name: text for name, text in table.references.items() if not re.search(r"\$\{(?!oc\.select:)[\w.]+:", text)
    }
    config, found = OmegaConf.create(), {}
    for name, value in {**table.defaults, **plain, **args}.items():
        with suppress(OmegaConfBaseException):
            OmegaConf.update(config, name, value if name in plain else literal(value), force_add=True)
    for name in plain.keys() - args.keys():
        with suppress(OmegaConfBaseException, RecursionError):
            value = OmegaConf.select(config, name, throw_on_missing=True)
            found[name] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    return found
