"""Finds the installed SkyRL, and puts arguments before its own parser and validator."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from rlrun_skyrl_keys import SKYRL, SKYRL_TRAIN, Package, choose_package, read
from rlrun_source_tree import SourceTree


class DataclassParser:
    """The parser of a SkyRL whose config is a tree of dataclasses."""

    def parse(self, args: Sequence[str]) -> Any:
        return importlib.import_module("skyrl.train.config").SkyRLTrainConfig.from_cli_overrides(list(args))

    def validate(self, config: Any) -> None:
        importlib.import_module("skyrl.train.utils.utils").validate_cfg(config)


class HydraParser:
    """The parser of a SkyRL whose config is Hydra's."""

    def __init__(self, package: str) -> None:
        self.package = package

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
        validate_cfg = importlib.import_module(f"{self.package}.utils.utils").validate_cfg
        # It imports flash_attn, which needs CUDA, only to read its version.
        stand_in: Any = types.SimpleNamespace(__version__="2.8.1")
        found = sys.modules.setdefault("flash_attn", stand_in)
        try:
            validate_cfg(config)
        finally:
            if found is stand_in:
                del sys.modules["flash_attn"]

    def _folder(self) -> Path:
        return Path(importlib.import_module(self.package).__path__[0], "config")


def describe(install: Mapping[str, Any]) -> dict[str, Any]:
    """Read the files as planning does. Nothing in SkyRL's keys needs an import."""
    package = _package(install)
    folders = SourceTree.of(dict(install), package.top).folders
    return read({**install, "folders": folders, "version": package.release})


def parse(case: Mapping[str, Any]) -> None:
    package, args = _package(case), case["args"]
    if any(arg.startswith("--config-") for arg in args):
        raise NotImplementedError("The run has a config file of its own")
    keys = describe({**case, "entrypoint": package.entrypoint})["tables"]["any"]
    if case["entrypoint"] != package.entrypoint:  # It may declare more.
        args = [arg for arg in args if arg.startswith(("hydra", "+")) or _is_among(arg.partition("=")[0], keys)]
    parser = HydraParser(package.name) if "@hydra" in keys else DataclassParser()
    # The plan reports a missing key itself, and knows where else the job may get one.
    with mock.patch.dict(os.environ, WANDB_API_KEY="unused"):
        parser.validate(parser.parse(args))


def _package(install: Mapping[str, Any]) -> Package:
    checkout = SourceTree([install["checkout"]] if install.get("checkout") else [])
    in_checkout = [one for one in (SKYRL, SKYRL_TRAIN) if checkout.file(one.name)]
    return choose_package(install, in_checkout or [one for one in (SKYRL, SKYRL_TRAIN) if _is_installed(one)])


def _is_installed(package: Package) -> bool:
    spec = importlib.util.find_spec(package.top)
    return bool(spec and spec.origin and (Path(spec.origin).parents[1] / package.folder).is_dir())


def _is_among(name: str, keys: Mapping[str, Any]) -> bool:
    return any(name.startswith(key[:-1]) if key.endswith(".*") else name == key for key in keys)
