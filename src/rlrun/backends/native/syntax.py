"""Command lines as argparse, Hydra and OmegaConf read them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlrun.backends.flag_table import Flag
from rlrun.backends.importing import UNKNOWN, BadArgumentError, NativeArg

_STAND_IN = re.compile(r"rlrunhole(\d+)x")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
_HYDRAS_FLAGS = {"-cn": "--config-name", "-cp": "--config-path", "-cd": "--config-dir"}


def flags(words: Sequence[str], table: Mapping[str, Flag]) -> list[NativeArg]:
    """A bare flag is true, and several values are a list."""
    found: list[tuple[str, list[str], int]] = []
    for at, word in enumerate(words):
        if flag := re.fullmatch(r"--([^\s=]+)(?:=(.*))?", word, re.DOTALL):
            found.append((flag[1], [] if flag[2] is None else [flag[2]], at))
        elif found:
            found[-1][1].append(word)
        else:
            raise BadArgumentError(at, "belongs to no flag")
    given = []
    for name, texts, at in found:
        is_text = table.get(name, Flag()).kind in ("str", "json")
        values = [text if is_text else _number_or_text(text) for text in texts]
        given.append(NativeArg(name, values if len(values) > 1 else values[0] if values else True, at))
    return given


def _number_or_text(text: str) -> int | float | str:
    if not _NUMBER.fullmatch(text) or len(text) > 30 or re.match(r"0\d", text):
        return text
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def overrides(words: Sequence[str], read: Callable[[str], Any]) -> list[NativeArg]:
    """KEY=VALUE words. A mapping becomes dotted keys, and Hydra's own flags keep their dashes."""
    given: list[NativeArg] = []
    remaining = enumerate(words)
    for at, word in remaining:
        name, equals, text = word.partition("=")
        name = _HYDRAS_FLAGS.get(name, name)
        if name in _HYDRAS_FLAGS.values():
            given.append(NativeArg(name, text if equals else next(remaining, (at, ""))[1], at))
        elif name.startswith("~"):
            raise BadArgumentError(at, "deletes a key from the config, which a native key cannot do")
        elif name in ("-m", "--multirun"):
            raise BadArgumentError(at, "starts Hydra's own sweep. Import one point, and sweep it with `train -m`")
        elif not equals or not re.fullmatch(r"\+{0,2}[\w./@$-]+", name) or name.startswith("-"):
            raise BadArgumentError(at, "is not KEY=VALUE, so the framework's parser would refuse it")
        else:
            try:
                value = _with_holes(read(UNKNOWN.sub(r"rlrunhole\1x", text)))
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, RecursionError) as problem:
                reason = f"gives {name} a value that the framework's parser would refuse. Put it in two kinds of quotes"
                raise BadArgumentError(at, reason) from problem
            given += (NativeArg(key, inner, at) for key, inner in flattened(name.lstrip("+"), value))
    return given


@cache
def _hydra() -> OverridesParser:
    return OverridesParser.create()


@cache
def hydra_value(text: str) -> Any:
    override = _hydra().parse_override(f"key={text}")
    if override.is_sweep_override():
        raise ValueError
    return override.value()


@cache
def yaml_value(text: str) -> Any:
    config = OmegaConf.to_container(OmegaConf.from_dotlist([f"key={text}"]))
    assert isinstance(config, dict)
    return config["key"]


def flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for inner, item in value.items():
            yield from flattened(f"{name}.{inner}" if name else str(inner), item)
    else:
        yield name, value


def _with_holes(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_holes(item) for item in value]
    if isinstance(value, dict):
        return {name: _with_holes(item) for name, item in value.items()}
    if isinstance(value, bytes) or "\0" in (value if isinstance(value, str) else ""):
        raise ValueError
    return _STAND_IN.sub("\0\\1\0", value) if isinstance(value, str) else value


def resolve_references(given: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    """`${trainer.project_name}` would lose its meaning in another config, so it is replaced by what it names."""
    reference = re.compile(r"(?<!\\)\$\{([\w.]+)\}")

    def resolved(value: Any) -> Any:
        known = {**defaults, **given}
        if (only := reference.fullmatch(value)) and only[1] in known:
            return known[only[1]]
        return reference.sub(lambda match: str(known.get(match[1], match[0])), value) if len(value) < 4096 else value

    for _ in range(4):
        given |= {name: resolved(value) for name, value in given.items() if isinstance(value, str) and "${" in value}
