"""The packaged options that an imported experiment starts from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from rlrun.config import gpus, keys
from rlrun.config.catalog import Catalog
from rlrun.config.layers import Settings
from rlrun.config.yaml_file import read_yaml

ANY_MODEL, ANY_GPU = "hf", "1gpu"
_SHAPE = "model.architecture."
_DEFINING = {f"{_SHAPE}{field}" for field in ("family", "layers", "hidden_size", "ffn_hidden_size")}
_TUNED = re.compile(r"[-_](instruct|base)$")


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"\0\d+\0", "", text).lower()).strip("_")


def model_name(values: Mapping[str, Any]) -> str:
    """Name the model after the folder of its weights."""
    path = str(values.get("model.path") or values.get("model.megatron_checkpoint") or "")
    return slug(os.path.basename(path.rstrip("/")))


def model_preset(values: Mapping[str, Any], catalog: Catalog) -> tuple[str, bool]:
    """Return the option that describes the model's shape, and whether it also names the same weights.

    Only a name that is a preset's own counts, with or without -Instruct or -Base. A plan compares its shape with
    the config.json of the weights, if they are on this machine.
    """
    name = os.path.basename(str(values.get("model.path") or "").rstrip("/")).lower()
    for option in catalog.options("model"):
        if slug(_TUNED.sub("", name)) != option:
            continue
        preset = _model_file(catalog, option)
        own = os.path.basename(str(preset.get("model.path"))).lower()
        agrees = all(preset.get(key, keys.DEFAULTS.get(key)) == values[key] for key in _DEFINING & values.keys())
        if f"{_SHAPE}family" in preset and _TUNED.sub("", own) == _TUNED.sub("", name) and agrees:
            return option, own == name
    return ANY_MODEL, False


def preset_of_file(paths: Iterable[str], catalog: Catalog) -> str:
    """Return the option that is named like a framework's model file, such as scripts/models/qwen3-4B.sh."""
    names = {slug(name) for path in paths for name in re.findall(r"(?:^|/)models/([^/]+)\.sh$", path)}
    if not names:
        return ANY_MODEL
    for option in catalog.options("model"):
        if family := _model_file(catalog, option).get(f"{_SHAPE}family"):
            by_family = option if option.startswith(family) else f"{family}_{option.partition('_')[2]}"
            if not names.isdisjoint((option, by_family)):
                return option
    return ANY_MODEL


# Each run of a loop asks for the same files.
@lru_cache(maxsize=64)
def _model_file(catalog: Catalog, option: str) -> Mapping[str, Any]:
    return dict(keys.flatten(read_yaml(catalog.require("model", option)).content))


@lru_cache(maxsize=64)
def values_of(catalog: Catalog, options: tuple[tuple[str, str], ...]) -> Mapping[str, Any]:
    settings = Settings()
    for layer in catalog.layers(dict(options)):
        settings.apply(layer)
    return settings.values


def hardware_preset(values: Mapping[str, Any], catalog: Catalog) -> str:
    name = f"{values.get('hardware.nodes')}x{values.get('hardware.gpus_per_node')}{values.get('hardware.gpu')}"
    return name if name in catalog.options("hardware") or gpus.hardware_of(name) else ANY_GPU
