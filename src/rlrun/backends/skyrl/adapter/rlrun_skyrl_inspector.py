"""Reads the keys of the installed SkyRL, and puts arguments before its own parser and validator."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import sys
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

Entry = tuple[str, Any]
"""The kinds of value that a key takes, joined by `|`, and its default."""
ANY: Entry = ("any", None)
_SCALARS = (bool, int, float, str)


class SkyRL:
    """The package `skyrl`, whose config is a tree of dataclasses."""

    version, distribution, package = "0.4.0", "skyrl", "skyrl.train"

    def parse(self, args: Sequence[str]) -> Any:
        return importlib.import_module("skyrl.train.config").SkyRLTrainConfig.from_cli_overrides(list(args))

    def validate(self, config: Any) -> None:
        importlib.import_module("skyrl.train.utils.utils").validate_cfg(config)

    def keys(self) -> dict[str, Entry]:
        config = self.parse([])
        return dict(_declared(type(config), config, ""))

    def sources(self) -> list[str]:
        return [inspect.getfile(type(self.parse([])))]


class SkyRLTrain:
    """The package `skyrl-train`, whose config is Hydra's."""

    version, distribution, package = "0.3.1", "skyrl-train", "skyrl_train"

    def parse(self, args: Sequence[str]) -> Any:
        """Parse through `hydra.main`, as SkyRL does: it can fail where composition alone does not."""
        configs: list[Any] = []

        def keep(config: Any) -> None:
            configs.append(config)

        main = importlib.import_module("hydra").main(str(self._folder()), "ppo_base_config", version_base=None)(keep)
        with mock.patch("sys.argv", ["main_base.py", *args]), mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
            main()
        return configs[0]

    def validate(self, config: Any) -> None:
        validate_cfg = importlib.import_module("skyrl_train.utils.utils").validate_cfg
        # It imports flash_attn, which needs CUDA, only to read its version.
        stand_in: Any = types.SimpleNamespace(__version__="2.8.1")
        found = sys.modules.setdefault("flash_attn", stand_in)
        try:
            validate_cfg(config)
        finally:
            if found is stand_in:
                del sys.modules["flash_attn"]

    def keys(self) -> dict[str, Entry]:
        config = self.parse(["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=stdout"])
        tree = importlib.import_module("omegaconf").OmegaConf.to_container(config, resolve=True)
        # Whatever else is in these goes to the inference engine.
        passed_on = dict.fromkeys(("generator.sampling_params.*", "generator.eval_sampling_params.*"), ANY)
        return {**dict(_exemplified(tree, "")), **passed_on}

    def sources(self) -> list[str]:
        return sorted(map(str, self._folder().rglob("*.yaml")))

    def _folder(self) -> Path:
        return Path(importlib.import_module(self.package).__path__[0], "config")


def describe(install: Mapping[str, Any]) -> dict[str, Any]:
    declared, other = _declared_first(install["version"])
    skyrl = other if _is_installed(other.package) and not _is_installed(declared.package) else declared
    tables = {"any": skyrl.keys()}
    try:
        version = importlib.metadata.version(skyrl.distribution)
    except importlib.metadata.PackageNotFoundError:
        version = None
    return {"version": version, "tables": tables, "sources": skyrl.sources(), "keys_version": skyrl.version}


def parse(case: Mapping[str, Any]) -> None:
    skyrl, args = _declared_first(case["version"])[0], case["args"]
    if isinstance(skyrl, SkyRL) and case["entrypoint"] != f"{skyrl.package}.entrypoints.main_base":
        keys = skyrl.keys()
        args = [arg for arg in args if _is_among(arg.partition("=")[0], keys)]  # The entry point may declare more.
    # The plan reports a missing key itself, and knows where else the job may get one.
    with mock.patch.dict(os.environ, WANDB_API_KEY="unused"):
        skyrl.validate(skyrl.parse(args))


def _declared_first(version: str | None) -> tuple[SkyRL | SkyRLTrain, SkyRL | SkyRLTrain]:
    return (SkyRLTrain(), SkyRL()) if version == SkyRLTrain.version else (SkyRL(), SkyRLTrain())


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ImportError:
        return False


def _is_among(name: str, keys: Mapping[str, Entry]) -> bool:
    return any(name.startswith(key[:-1]) if key.endswith(".*") else name == key for key in keys)


def _declared(section: Any, defaults: Any, prefix: str) -> Iterator[tuple[str, Entry]]:
    """List the keys of a dataclass. `defaults` is None for a section that is unset until one of its keys is given."""
    hints = typing.get_type_hints(section)
    for field in dataclasses.fields(section):
        key, default, options = prefix + field.name, getattr(defaults, field.name, None), _options(hints[field.name])
        if inner := next(filter(dataclasses.is_dataclass, options), None):
            yield from _declared(inner, default, f"{key}.")
        elif any((typing.get_origin(option) or option) is dict for option in options):
            yield f"{key}.*", ANY
        else:
            yield key, ("|".join(map(_kind, options)), _portable(default))


def _options(hint: Any) -> list[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [option for option in (typing.get_args(hint) if is_union else [hint]) if option is not type(None)]


def _kind(hint: Any) -> str:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if list in (hint, origin):
        return f"list[{_kind(inner[0]) if inner else 'any'}]"
    if origin is typing.Literal:
        return _kind(type(inner[0]))
    return str(hint.__name__) if hint in _SCALARS else "any"


def _exemplified(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Entry]]:
    """List the keys of a YAML file, which shows a type only by its default."""
    for name, value in tree.items():
        key = prefix + name
        if name == "deepspeed_config":
            continue  # rlrun never chooses that strategy.
        if value == {} or name.endswith(("_kwargs", "rope_scaling")):
            yield f"{key}.*", ANY
        elif isinstance(value, dict):
            yield from _exemplified(value, f"{key}.")
        else:
            # A fraction that defaults to nothing is written as 0.
            yield key, (_kind(float if type(value) is int and not value else type(value)), _portable(value))


def _portable(default: Any) -> Any:
    """Leave out the paths, which are this machine's."""
    return default if type(default) in _SCALARS and "/" not in str(default) else None
