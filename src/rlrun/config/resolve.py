"""From merged settings to a valid Run: interpolations, paths and types."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from rlrun.config import keys, secrets, validation
from rlrun.config.layers import Settings
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.config.schema.env import GYM_SOURCE, is_url
from rlrun.config.types import Mark, Section
from rlrun.findings import RlrunError, error, is_placeholder
from rlrun.runtime.secrets import secret_values

MISSING = "???"
RUN_DIR = "<run.dir>"
"""What `${run.dir}` stands for until the id, and so the folder, is known."""
_NOT_TEXT = {key for key in keys.FIELDS if not keys.takes_text(key)}
_TYPED_SECTIONS = [name for name, field in Run.model_fields.items() if keys.section_of(field)]
_PATHS = keys.marked(Mark.PATH)
_PATHS_OR_NAMES = [key for key in keys.marked(Mark.PATH_OR_NAME) if key not in keys.DATA]
_VARIABLES = ("backend.variables.", "env.variables.")
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_HUB_DATA = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:/]+){1,2}|\w[\w.-]*/\w([\w-]|\.(?=\d))*", re.ASCII)
"""With a split, or with nothing that looks like a file's suffix."""
MAX_CHARACTERS = 100_000
_NAMED_KEY = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w-]+(?:\.[\w-]+)*)")
_SHELL_LINES = "launcher.setup"
"""Its `${` is the shell's."""
_REFERENCE = re.compile(r"\$\{(?!oc\.env:|rlrun\.percent:)([^{}]*)")
"""What follows each `${`, but for the resolvers that read no key by themselves."""

OmegaConf.register_new_resolver("rlrun.percent", lambda percent, whole: int(whole) * int(percent) // 100, replace=True)


def resolve(
    settings: Settings, presets: Settings, interpolator: Interpolator | None = None, validator: Validator | None = None
) -> Run:
    """Interpolate and validate the settings. `presets` holds the values to suggest in place of bad ones."""
    values = {key: value for key, value in settings.values.items() if not key.startswith("from_env.")}
    values |= {key: f"<{key}>" for key in missing_site_values(settings)}
    if unset := [key for key in _missing(values) if not key.startswith("site.")]:
        each = (
            error("missing-value", f"{key} needs a value{settings.where(key)}: add {key}=...", key) for key in unset
        )
        raise RlrunError(*each)
    resolved = (interpolator or Interpolator()).resolve(values, settings)
    refusals = (secrets.refusal(key, value, settings.where(key)) for key, value in resolved.items())
    if leaks := list(filter(None, refusals)):
        raise RlrunError(*leaks)
    values |= resolved
    values = {key: value for key, value in values.items() if not key.startswith("site.")}
    values |= {key: _as_number(values[key]) for key in _NOT_TEXT & values.keys() if isinstance(values[key], str)}
    values |= _absolute_paths(values, settings)

    def fix(key: str) -> list[str]:
        usual = presets.get(key)
        if settings.origins.get(key) is presets.origins.get(key):
            usual = keys.DEFAULTS.get(key)
        return [f"{key}={format_value(usual)}"] if key in keys.DEFAULTS and usual != MISSING else []

    try:
        run = (validator or Validator()).validate(values)
    except ValidationError as problem:
        raise RlrunError(*validation.describe(problem, where=settings.where, fix=fix)) from problem
    _check_texts(run, values, settings)
    return run


def missing_site_values(settings: Settings) -> list[str]:
    """Return the `site.*` keys that a preset declares, that nothing has filled in, and that something reads."""
    unset = [key for key in _missing(settings.values) if key.startswith("site.")]
    return [key for key in unset if any(f"${{{key}}}" in str(value) for value in settings.values.values())]


def with_run_dir(run: Run, run_dir: str) -> Run:
    """Fill in `${run.dir}`, which native keys and variables may hold."""

    def fill(values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value.replace(RUN_DIR, run_dir) if isinstance(value, str) else value for name, value in values.items()
        }

    open_sections: list[Mapping[str, object]] = [run.backend.variables, run.env.variables, *run.native.values()]
    if not any(keys.holding(RUN_DIR, values) for values in open_sections):
        return run
    native = {name: fill(values) for name, values in run.native.items()}
    variables = {key: fill(run.value(key)) for key in ("backend.variables", "env.variables")}
    return run.with_values({"native": native, **variables})


class Interpolator:
    """Resolves `${...}` with a cache. Use one for each plan, during which environment variables do not change."""

    def __init__(self) -> None:
        self._resolved: dict[str, dict[str, Any]] = {}

    def resolve(self, values: Mapping[str, Any], settings: Settings) -> Mapping[str, Any]:
        """Return the resolved value of each key that has an interpolation."""
        pending = [key for key in keys.holding("${", values) if key != _SHELL_LINES]
        if not pending:
            return {}
        defaults = {
            key: value for key, value in keys.DEFAULTS.items() if key not in keys.MAPPINGS or not settings.has(key)
        }
        whole = {**defaults, **values, _SHELL_LINES: keys.DEFAULTS[_SHELL_LINES], "run.dir": RUN_DIR}
        named = [name for key in pending for name in _REFERENCE.findall(str(values[key]))]
        if not all(name in whole for name in named):  # A section, a relative or computed key, or another resolver.
            return _resolved(pending, whole, settings)
        needed = {key: whole[key] for key in (*pending, *named)}
        if (cache_key := repr(needed)) not in self._resolved:  # As text, 1 is not 1.0 or true.
            self._resolved[cache_key] = _resolved(pending, needed, settings)
        return self._resolved[cache_key]


class Validator:
    """Builds Runs. Use one for each plan, whose points then share the sections in which they are alike."""

    def __init__(self) -> None:
        self._sections: dict[tuple[str, str], Section] = {}

    def validate(self, values: Mapping[str, Any]) -> Run:
        tree = keys.nest(values)
        given = {name: (name, repr(tree.get(name, {}))) for name in _TYPED_SECTIONS}  # As text, 1 is not 1.0 or true.
        known = {name: self._sections[text] for name, text in given.items() if text in self._sections}
        run = Run.model_validate(tree | known)
        self._sections |= {text: getattr(run, name) for name, text in given.items()}
        return run


def _missing(values: Mapping[str, Any]) -> list[str]:
    if MISSING not in values.values():  # Much the faster test, and each point of a sweep asks three times.
        return []
    return [key for key, value in values.items() if value == MISSING]


def _check_texts(run: Run, values: Mapping[str, Any], settings: Settings) -> None:
    for key in keys.holding("\0", values):
        raise RlrunError(error("bad-value", f"{key} holds a NUL character{settings.where(key)}.", key))
    known_secrets = secret_values(run.run.secrets) if run.run.secrets else {}
    for name, secret in known_secrets.items():
        holders = [key for key, value in values.items() if secret in str(value)]
        if holders and name in run.run.secrets:
            message = f"{holders[0]} holds the value of the secret {name}{settings.where(holders[0])}. Remove it."
            raise RlrunError(error("secret-in-config", message, holders[0]))
    for key in values:
        if key.startswith(_VARIABLES) and not _VARIABLE_NAME.fullmatch(keys.path(key)[-1]):
            message = f"{key} is not a variable's name{settings.where(key)}. Use letters, digits and `_`."
            raise RlrunError(error("unknown-key", message, key))


def _as_number(text: str) -> float | str:
    """Convert text to a number if it is one. A quoted number is text, and so is what `${oc.env:NAME}` gives."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def _absolute_paths(values: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Make paths absolute, as the trainer starts elsewhere. Links stay: a resolved python would leave its venv."""

    def absolute(key: str, text: Any) -> Any:
        if not text or not isinstance(text, str) or is_placeholder(text):
            return text
        base = settings.origins[key].base if key in settings.origins else ""
        return os.path.abspath(os.path.join(base, os.path.expanduser(text)))

    def source(key: str, text: Any) -> Any:
        if not isinstance(text, str) or text.isidentifier() or text.startswith(GYM_SOURCE):
            return text
        path = absolute(key, text)
        return path if not _HUB_DATA.fullmatch(text) or os.path.exists(path) else text

    def code(key: str, text: Any) -> Any:
        is_file = isinstance(text, str) and re.search(r"\.py(:|$)", text) and not is_url(text)
        return absolute(key, text) if is_file else text

    paths: dict[str, Any] = {}
    for key, value in values.items():
        if not key.startswith("env."):
            continue
        kind = keys.like(key)
        if kind == "env.reward" or kind in keys.AGENTS:
            paths[key] = [code(key, one) for one in value] if isinstance(value, list) else code(key, value)
        elif kind == "env.include" and value:
            paths[key] = [absolute(key, one) for one in (value if isinstance(value, list) else [value])]
        elif kind in keys.DATA:
            paths[key] = [source(key, one) for one in value] if isinstance(value, list) else source(key, value)
    for key in (*_PATHS, *_PATHS_OR_NAMES, "backend.python", "backend.container"):
        text = values.get(key, keys.DEFAULTS[key])
        if not text or not isinstance(text, str) or is_placeholder(text):
            continue
        path = absolute(key, text)
        if key == "backend.container":
            is_path = os.path.exists(path) or text.endswith((".sif", ".sqsh"))
        elif key in _PATHS_OR_NAMES:
            is_path = os.path.exists(path) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII)
        else:
            is_path = key in _PATHS or "/" in text
        if is_path:
            paths[key] = path
    return paths


def _expanded_size(key: str, values: Mapping[str, Any], sizes: dict[str, int]) -> int:
    """Count the characters that resolving a key reads. OmegaConf resolves a key anew each time that it is named."""
    if key not in sizes:
        text = str(values[key])
        sizes[key] = size = len(text)  # For a key that names itself, which OmegaConf reports.
        for dots, name in _NAMED_KEY.findall(text):
            name = ".".join([*key.split(".")[: -len(dots)], name]) if dots else name
            named = [name] if name in values else [one for one in values if one.startswith(f"{name}.")]
            size += sum(_expanded_size(one, values, sizes) for one in named)
        sizes[key] = size
    return sizes[key]


def _resolved(pending: Sequence[str], values: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    key, sizes = pending[0], dict[str, int]()
    try:
        for key in pending:
            if _expanded_size(key, values, sizes) > MAX_CHARACTERS:
                message = f"{key}{settings.where(key)} would expand to over {MAX_CHARACTERS:,} characters. Nest less."
                raise RlrunError(error("bad-interpolation", message, key))
        tree = OmegaConf.create(keys.nest(values))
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
    return resolved
