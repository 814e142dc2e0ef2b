"""The variables of a launch script that a preset replaces, as overrides.

A preset lists them under `from_env`, each with the `key` that it sets and, where the two differ in
meaning, how it is `read_as`.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from rlrun.config import keys, validation
from rlrun.config.catalog import Catalog
from rlrun.config.layers import Settings
from rlrun.config.overrides import Override, parse_overrides
from rlrun.config.types import Section
from rlrun.findings import Finding, RlrunError, error, note

OWN_ENV = "native"
"""The env of a framework's config file that matches no preset."""


class Variable(Section):
    key: str | None = None
    read_as: Literal["value", "env_file", "samples_per_update", "nothing"] = "value"
    envs: list[str] = []
    """For an `env_file`: the envs that a file of the same name selects."""


def declared_and_set(settings: Settings) -> dict[str, Variable]:
    """Those of the presets' variables that have a value. As in bash's `${X:-}`, empty is unset."""
    declared = keys.nest({key: value for key, value in settings.values.items() if key.startswith("from_env.")})
    variables = {}
    for name, entry in declared.get("from_env", {}).items():
        try:
            variable = Variable.model_validate({"key": entry} if isinstance(entry, str) else entry)
        except ValidationError as problem:
            found = validation.describe(
                problem,
                where=settings.where,
                advice=lambda _: "",
                siblings=lambda _: list(Variable.model_fields),
                prefix=f"from_env.{name}.",
            )
            raise RlrunError(*found) from problem
        if os.environ.get(name):
            variables[name] = variable
    return variables


def unused(variables: Mapping[str, Variable], *, applied: bool) -> Iterator[Finding]:
    if names := [name for name, variable in variables.items() if variable.key and not applied]:
        verb, them = ("is", "it") if len(names) == 1 else ("are", "them")
        message = f"{', '.join(names)} {verb} set in your environment, but not used. Add --from-env to apply {them}."
        yield note("variable-not-used", message, *(str(variables[name].key) for name in names))
    for name in (name for name, variable in variables.items() if variable.key is None):
        yield note(
            "variable-not-used", f"{name} is set in your environment, but not used: it has no effect on training."
        )


def as_overrides(name: str, variable: Variable, catalog: Catalog) -> list[Override]:
    """What a variable sets, unless that depends on the other settings."""
    text = os.environ[name]
    if variable.key is None or variable.read_as == "samples_per_update":
        return []
    if variable.read_as == "env_file":
        env = Path(text).stem if Path(text).stem in variable.envs else OWN_ENV
        return [Override("env", env, is_group=True), Override(variable.key, text)]
    if keys.takes_text(variable.key):
        return [Override(variable.key, text.replace("${", r"\${"))]
    try:
        return list(parse_overrides([f"{variable.key}={text}"], catalog).axes[0])
    except RlrunError as problem:
        message = f"${name} is {text}, which is not one value for {variable.key}."
        raise RlrunError(error("bad-value", message, variable.key)) from problem


def minibatches(name: str, samples_per_step: int) -> Override:
    """A batch size in samples, as the number of updates that it cuts a rollout into."""
    text = os.environ[name].strip()
    if not text.isdecimal() or int(text) == 0 or samples_per_step % int(text):
        message = (
            f"${name} is {text}, but must divide a rollout's {samples_per_step} samples. "
            "Unset it, and the batch size follows from algorithm.minibatches."
        )
        raise RlrunError(error("batch-not-divisible", message, "algorithm.minibatches"))
    return Override("algorithm.minibatches", samples_per_step // int(text))
