"""Two runs side by side, by what they mean and not by their frameworks' names for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rlrun import backends
from rlrun.backends.base import Facts
from rlrun.config import keys
from rlrun.config.resolve import RUN_DIR
from rlrun.config.schema import Run
from rlrun.config.types import Mark
from rlrun.findings import Finding, difference
from rlrun.plan.checks import config
from rlrun.plan.explain import flat_values
from rlrun.plan.identity import deciding_values
from rlrun.plan.planner import open_catalog

_MATHS = set(keys.unmarked(Mark.NO_MATHS))
_ALWAYS_MATHS = set(keys.marked(Mark.ALWAYS_MATHS))


@dataclass(frozen=True)
class Side:
    """One of the two runs, planned or stored."""

    id: str
    name: str
    directory: Path
    run: Run
    facts: Facts


class Difference(NamedTuple):
    """A key whose value differs between the two runs."""

    key: str
    first: Any
    second: Any
    in_maths: bool
    """False for what is known to change only speed, memory, bookkeeping or which framework runs."""


@dataclass(frozen=True)
class Comparison:
    """What `rlrun diff` shows."""

    values: list[Difference]
    only_first: list[Finding]
    """How the first run's backend departs from the settings' meaning, where the second's does not."""
    only_second: list[Finding]


def compare(first: Side, second: Side) -> Comparison:
    left, right = _values(first), _values(second)
    # Equal ids are one experiment, even if two sites keep its files in different places.
    maths = set() if first.id == second.id else _maths_keys(first, left) | _maths_keys(second, right)
    maths |= {"run.steps", "run.epochs"}
    if first.run.backend.name != second.run.backend.name:
        maths -= _usual_native_keys(first, left) | _usual_native_keys(second, right)
    differing = [key for key in left | right if left.get(key) != right.get(key)]
    values = [Difference(key, left.get(key), right.get(key), key in maths) for key in differing]
    ours, theirs = _backend_differences(first, second), _backend_differences(second, first)
    return Comparison(values, [one for one in ours if one not in theirs], [one for one in theirs if one not in ours])


def _values(side: Side) -> dict[str, Any]:
    values = {
        key: value.replace(str(side.directory), RUN_DIR) if isinstance(value, str) else value
        for key, value in flat_values(side.run).items()
    }
    digests = {key: digest for key, digest in side.facts.digests.items() if digest and digest != side.run.env.name}
    return values | {f"contents of {key}": digest if "/" in digest else digest[:12] for key, digest in digests.items()}


def _maths_keys(side: Side, values: Mapping[str, Any]) -> set[str]:
    run = side.run
    backend, prefix = backends.get(run.backend.name), f"native.{run.backend.name}."
    deciding = deciding_values(run, backend, side.facts, {}).keys()
    found = {key for key in deciding if key in _MATHS or key.startswith("env.variables.")}
    if backend.averages_by_micro_batch(run):
        found |= {"optim.micro_batch_size", "optim.micro_batch_tokens"}
    found |= {prefix + name for name in backend.deciding_native(run) if not backend.leaves_maths_alone(name)}
    # Of a mapping's entries, only paths and columns can change while the contents stay.
    entries = (key for key in values if keys.mapping_of(key))
    found |= {key for key in entries if keys.like(key) in _ALWAYS_MATHS or keys.like(key) not in keys.FIELDS}
    return found | _ALWAYS_MATHS | {key for key in values if key.startswith("contents of ")}


def _usual_native_keys(side: Side, values: Mapping[str, Any]) -> set[str]:
    """Return the native keys from the backend's own preset, which only make it behave as the others do."""
    layers = open_catalog().layers({"backend": side.run.backend.name})
    usual = (pair for layer in layers if layer.group == "backend" for pair in layer.values.items())
    return {key for key, value in usual if key.startswith("native.") and values.get(key) == value}


def _backend_differences(side: Side, other: Side) -> list[Finding]:
    run = side.run.with_episodes_merged()
    backend = backends.get(run.backend.name)
    findings = [*config.check(run, backend, side.facts), *backend.check(run, side.facts)]
    found = [finding for finding in findings if finding.is_difference or finding.code == "unsupported"]
    if not run.env.is_portable and run.backend.name != other.run.backend.name:
        message = f"env={run.env.name} is graded by {backend.title}'s own code."
        found.append(difference("reward-differs", message, "env.reward"))
    return found
