"""From merged settings to a valid Run: interpolations, paths and types."""

from __future__ import annotations

import os
import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from rlrun.config import keys, validation
from rlrun.config.layers import Settings
from rlrun.config.overrides import spell
from rlrun.config.schema import Run
from rlrun.findings import RlrunError, error

MISSING = "???"
_PATHS = ("run.root", "backend.checkout", "model.megatron_checkpoint")
_PATHS_OR_HUB_NAMES = ("model.path", "model.tokenizer")


def resolve(settings: Settings, presets: Settings) -> Run:
    """`presets` holds the values to propose in place of bad ones."""
    values = {key: value for key, value in settings.values.items() if not key.startswith("from_env.")}
    if unset := [key for key, value in values.items() if value == MISSING]:
        raise RlrunError(
            *(error("missing-value", f"{key} needs a value{settings.where(key)}: add {key}=...", key) for key in unset)
        )
    values |= _interpolated(values, settings)
    values |= _absolute_paths(values, settings)

    def advice(key: str) -> str:
        usual = presets.get(key)
        if settings.origins.get(key) is presets.origins.get(key):
            usual = keys.DEFAULTS.get(key)
        return f" Try {key}={spell(usual)}." if key in keys.DEFAULTS else ""

    try:
        run = Run.model_validate(keys.nest(values))
    except ValidationError as problem:
        raise RlrunError(*validation.describe(problem, where=settings.where, advice=advice)) from problem
    for key, value in values.items():
        if isinstance(value, str) and "\0" in value:
            raise RlrunError(error("bad-value", f"{key} holds a NUL character{settings.where(key)}.", key))
    for name in run.backend.variables:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            key = f"backend.variables.{name}"
            message = f"{key} is not a variable's name{settings.where(key)}. Use letters, digits and `_`."
            raise RlrunError(error("unknown-key", message, key))
    return run


def _interpolated(values: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """OmegaConf is slow, so it sees only the runs that need it."""
    pending = [key for key, value in values.items() if isinstance(value, str | list) and "${" in str(value)]
    if not pending:
        return {}
    key = pending[0]
    try:
        tree = OmegaConf.create(keys.nest(keys.DEFAULTS | values))
        resolved = {}
        for key in pending:
            node: Any = tree
            for name in keys.path(key):
                node = node[name]
            resolved[key] = OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except (OmegaConfBaseException, RecursionError) as problem:
        cause = str(problem).partition("\n")[0].rstrip(".")
        message = (
            f"{key} is {values[key]}{settings.where(key)}, which does not resolve: {cause}. "
            r"Write ${KEY} for another key, ${oc.env:NAME} for a variable, and \${ for the two characters."
        )
        raise RlrunError(error("bad-interpolation", message, key)) from problem
    return {
        key: _as_number(value) if not keys.takes_text(key) and key in keys.FIELDS else value
        for key, value in resolved.items()
    }


def _as_number(value: Any) -> Any:
    """`${oc.env:NAME}` gives text, also where a number is meant."""
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    return value


def _absolute_paths(values: dict[str, Any], settings: Settings) -> dict[str, str]:
    """The trainer starts in another folder. Links are kept: resolving a venv's python would leave the venv."""
    paths = {}
    for key in (*_PATHS, *_PATHS_OR_HUB_NAMES, "backend.python"):
        text = values.get(key, keys.DEFAULTS[key])
        if not text or not isinstance(text, str):
            continue
        base = settings.origins[key].base if key in settings.origins else ""
        path = os.path.abspath(os.path.join(base, os.path.expanduser(text)))
        if key in _PATHS_OR_HUB_NAMES:
            is_path = os.path.exists(path) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII)
        else:
            is_path = key in _PATHS or "/" in text
        if is_path:
            paths[key] = path
    return paths
