"""The variables of a launch script that a preset replaces, as overrides.

A preset lists them under `from_env`, each with the `key` that it sets and, where the two differ in
meaning, how it is `read_as`.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from rlrun.config import keys, secrets, validation
from rlrun.config.catalog import Catalog
from rlrun.config.layers import Settings
from rlrun.config.overrides import Override, literal, parse_overrides
from rlrun.config.types import Section, Text
from rlrun.findings import Finding, RlrunError, error, note

NATIVE_ENV = "native"
"""The env of a framework's config file that matches no preset."""

ReadAs = Literal["value", "text", "switch", "json_update", "layout", "env_file", "samples_per_update", "nothing"]
"""A `value` is in the override grammar, a `switch` is on at 1, and a `json_update` adds to the preset's JSON object."""


class Variable(Section):
    """A preset's declaration of one variable."""

    key: str | None = None
    read_as: ReadAs = "value"
    default: Text | None = None
    """The script's own value, which the preset already stands for."""
    also: list[str] = []
    """Overrides that come with any other value."""
    envs: list[str] = []
    """For an `env_file`: the envs that a file of the same name selects."""


def declared_and_set(settings: Settings) -> dict[str, Variable]:
    """Return the presets' variables that have a value. As in bash's `${X:-}`, empty is unset."""
    declared = keys.nest({key: value for key, value in settings.values.items() if key.startswith("from_env.")})
    variables = {name: _parse(name, entry, settings) for name, entry in declared.get("from_env", {}).items()}
    return {name: one for name, one in variables.items() if os.environ.get(name) not in (None, "", one.default)}


def unused(variables: Mapping[str, Variable], *, applied: bool) -> Iterator[Finding]:
    names = [name for name, variable in variables.items() if variable.key]
    if names and not applied:
        verb, them = ("is", "it") if len(names) == 1 else ("are", "them")
        message = f"{', '.join(names)} {verb} set in your environment, but not used. Add --from-env to apply {them}."
        yield note("variable-not-used", message, *(str(variables[name].key) for name in names))
    for name, variable in variables.items():
        if variable.key is None:
            message = f"{name} is set in your environment, but not used: it has no effect on training."
            yield note("variable-not-used", message)


def as_overrides(name: str, variable: Variable, presets: Settings, catalog: Catalog) -> list[Override]:
    """Return the overrides that a variable stands for, or none if they depend on the command line."""
    if variable.key is None or variable.read_as == "samples_per_update":
        return []
    companions = [axis[0] for axis in parse_overrides(variable.also, catalog).axes] if variable.also else []
    return [*_read(name, variable.key, variable, presets, catalog), *companions]


def minibatches(name: str, samples_per_step: int) -> Override:
    """Convert a batch size in samples to the number of updates that it cuts a rollout into."""
    text = os.environ[name].strip()
    if not text.isdecimal() or int(text) == 0 or samples_per_step % int(text):
        message = (
            f"${name} is {text}, but must divide a rollout's {samples_per_step} samples. "
            "Unset it, and the batch size follows from algorithm.minibatches."
        )
        raise RlrunError(error("batch-not-divisible", message, "algorithm.minibatches"))
    return Override("algorithm.minibatches", samples_per_step // int(text))


def _parse(name: str, entry: Any, settings: Settings) -> Variable:
    try:
        return Variable.model_validate({"key": entry} if isinstance(entry, str) else entry)
    except ValidationError as problem:
        names, prefix = list(Variable.model_fields), f"from_env.{name}."
        found = validation.describe(problem, where=settings.where, siblings=lambda _: names, prefix=prefix)
        raise RlrunError(*found) from problem


def _read(name: str, key: str, variable: Variable, presets: Settings, catalog: Catalog) -> list[Override]:
    text = os.environ[name]
    if variable.read_as == "env_file":
        env = Path(text).stem if Path(text).stem in variable.envs else NATIVE_ENV
        return [Override("env", env, is_group=True), Override(key, text)]
    if variable.read_as == "switch":
        return [Override(key, text == "1")]
    if variable.read_as == "json_update":
        return [Override(key, _updated_json(presets.get(key) or "{}", _json_object(name, key)))]
    if variable.read_as == "layout":
        layout = _layout(presets)
        return [Override(changed, layout[changed]) for changed in dict.fromkeys([key, "hardware.nodes"])]
    if variable.read_as == "text" or keys.takes_text(key):
        return [Override(key, literal(text))]
    try:
        return list(parse_overrides([f"{key}={text}"], catalog).axes[0])
    except RlrunError as problem:
        raise RlrunError(error("bad-value", f"${name} is {text}, which is not one value for {key}.", key)) from problem


def _updated_json(preset: str, update: Mapping[str, Any]) -> str:
    """Merge `update`, taken literally, into the preset's JSON object, whose interpolations still resolve."""
    members = {name: json.dumps(value) for name, value in json.loads(preset).items()}
    members |= {name: literal(json.dumps(value)) for name, value in update.items()}
    return "{" + ", ".join(f"{json.dumps(name)}: {value}" for name, value in members.items()) + "}"


def _json_object(name: str, key: str) -> dict[str, Any]:
    """Parse a variable that holds more variables. Any of them may be a secret, so no message repeats it."""
    fix = 'Write it like {"NAME": "value"}.'
    try:
        found = json.loads(os.environ[name])
    except json.JSONDecodeError as problem:
        message = f"${name} is not JSON ({problem.msg}: line {problem.lineno}, column {problem.colno}). {fix}"
        raise RlrunError(error("bad-value", message, key)) from problem
    if not isinstance(found, dict):
        raise RlrunError(error("bad-value", f"${name} is not an object. {fix}", key))
    for inner, value in found.items():
        if leak := secrets.refusal(f"{key}.{inner}", value, f" (from ${name})"):
            raise RlrunError(leak)
    return found


def _layout(presets: Settings) -> dict[str, int]:
    """Return the keys that the `layout` variables set. A script counts training nodes, and `hardware.nodes` all."""
    nodes, per_node, separate = "hardware.nodes", "hardware.gpus_per_node", "rollout.separate_gpus"
    layout: dict[str, int] = {key: presets.get(key) for key in (nodes, per_node, separate)}

    def generating_nodes() -> int:
        return math.ceil(layout[separate] / max(layout[per_node], 1))

    layout[nodes] -= generating_nodes()
    for name, variable in declared_and_set(presets).items():
        if variable.read_as == "layout" and variable.key:
            if not os.environ[name].strip().isdecimal():
                message = f"${name} is {os.environ[name]}, but must be a whole number."
                raise RlrunError(error("bad-value", message, variable.key))
            layout[variable.key] = int(os.environ[name])
    layout[nodes] += generating_nodes()
    return layout
