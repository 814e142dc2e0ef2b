"""Overrides in Hydra's grammar, each as the values that it gives its key."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from hydra.core.override_parser import types as hydra_types
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rlrun.config import keys, secrets
from rlrun.config.catalog import SWEEP, Catalog
from rlrun.config.distributions import Choice, Distribution, Interval
from rlrun.config.layers import REMOVED
from rlrun.findings import Finding, RlrunError, error, note

MAX_POINTS = 100_000
TYPED = "on the command line"
_TAGS = {"log", "random"}
_SUBMITIT_LAUNCHERS = {"submitit_slurm": "slurm", "submitit_local": "local", "basic": "local"}
_SUBMITIT_KEYS = {
    **{name: f"launcher.{name}" for name in ("account", "partition", "qos", "constraint", "setup")},
    **{name: f"launcher.sbatch.{name}" for name in ("comment", "exclude", "nodelist", "gres", "mem_per_gpu")},
    "nodes": "hardware.nodes",
    "gpus_per_node": "hardware.gpus_per_node",
    "timeout_min": "launcher.time",
    "array_parallelism": "launcher.max_parallel",
    "cpus_per_task": "launcher.cpus_per_node",
    "max_num_timeout": "launcher.retries",
    "srun_args": "launcher.srun",
    "mem_gb": "launcher.memory",
    "signal_delay_s": "launcher.save_margin",
    "additional_parameters": "launcher.sbatch",
}
_SUBMITIT_UNITS = {"mem_gb": "G", "signal_delay_s": "s"}


@dataclass(frozen=True)
class Override:
    """One `KEY=VALUE`, or one choice of a group's option."""

    key: str
    value: Any
    is_group: bool = False
    is_swept: bool = False
    where: str = TYPED
    """Where it was given: on the command line, or in a sweep's file."""
    undoes_earlier: bool = False
    """It removes a key that an earlier override had set, as a pasted fix does."""

    @property
    def text(self) -> str:
        """The override as it would be typed."""
        return f"~{self.key}" if self.value is REMOVED else f"{self.key}={format_value(self.value)}"


@dataclass(frozen=True)
class Repeat:
    """A seed, as an offset from the presets' seed. Not every backend accepts 0."""

    number: int


Axis = list[Override]
"""The overrides that one key takes in turn, or one whose value is a `Distribution`."""


@dataclass(frozen=True)
class ParsedOverrides:
    """A command line's overrides, as one axis for each key."""

    axes: Sequence[Axis]
    findings: Sequence[Finding] = ()


def format_value(value: Any) -> str:
    """Write a value in the override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{format_value(inner)}" for name, inner in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    is_plain = re.fullmatch(r"[\w/.-]+", value, re.ASCII) and not _reads_as_non_text(value)
    return value if is_plain else hydra_types.QuotedString(value, hydra_types.Quote.single).with_quotes()


def literal(value: Any) -> Any:
    """Escape `${`, which OmegaConf interpolates unless an odd number of backslashes precedes it."""
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def assignment(key: str, value: Any) -> str:
    """Return the override that gives `key` exactly this value, with no interpolation."""
    return f"{key}={format_value(literal(value))}"


def removal(key: str) -> str:
    """Return the override that takes `key` away."""
    return f"~{key}"


def parse_overrides(texts: Sequence[str], catalog: Catalog, *, multirun: bool = False) -> ParsedOverrides:
    axes: dict[str, Axis] = {}
    findings, problems = [], list[Finding]()
    for text in texts:
        try:
            found = _split(parse_axis(text, catalog, multirun=multirun))
        except RlrunError as problem:
            problems += problem.findings
            continue
        for axis in found:
            key = axis[0].key
            earlier = axes.pop(key, None)
            if earlier and axis[0].value is REMOVED and (earlier[0].undoes_earlier or earlier[0].value is not REMOVED):
                axes[key] = [replace(axis[0], undoes_earlier=True)]
                continue
            if earlier not in (None, axis):
                findings.append(note("repeated-key", f"{key} is given twice; the last one counts.", key))
            axes[key] = axis
    if problems:
        raise RlrunError(*problems)
    return ParsedOverrides(list(axes.values()), findings)


def parse_axis(text: str, catalog: Catalog, *, multirun: bool = False, where: str = TYPED) -> Axis:
    text = from_submitit(text)
    name, equals, typed = text.partition("=")
    key, quoted = name.lstrip("+~"), f'"{name}={format_value(typed)}"'

    def refuse(problem: str) -> RlrunError:
        place = "" if where == TYPED else f" ({where})"
        return RlrunError(error("bad-override", f"{text}{place} {problem}", key))

    if leak := secrets.refusal(key, typed or None, f" ({where})"):
        raise RlrunError(leak)
    if not equals and not text.startswith("~"):
        raise refuse("is not an override. Write KEY=VALUE, with no spaces around the `=`.")
    if key.startswith(("native.", "launcher.sbatch.")) and ".-" in key:
        raise refuse(f"names a flag with its dashes. Write {re.sub(r'[.]-+', '.', key)}.")
    template = Override(key, None, catalog.is_group(key), where=where)
    try:
        parsed = OverridesParser.create().parse_override(text)
    except (HydraException, RecursionError) as problem:
        # Hydra wants quotes around `~`, accents and brackets, but in a path or a name they can only be text.
        if (keys.takes_text(key) or template.is_group) and not re.search(r"""^["'\[{]|,|\$\{""", typed):
            return [replace(template, value=typed)]
        cause = f": {str(problem).splitlines()[0]}" if str(problem).strip() else ""
        raise refuse(f"does not parse{cause}. If the value is text, quote it: {quoted}") from problem
    if parsed.package is not None:
        raise refuse("moves a group to another package, which rlrun does not do.")
    if parsed.is_delete():
        if template.is_group:
            raise refuse(f"would leave no {key}. Choose another with {key}=NAME.")
        return [replace(template, value=REMOVED)]
    if not parsed.is_sweep_override():
        return [_with_value(template, parsed.value(), typed)]
    if not multirun:
        raise refuse(f"has several values. Add -m to sweep over them, or quote one text: {quoted}")
    try:
        return _swept(parsed, typed, replace(template, is_swept=True), catalog)
    except ValueError as problem:
        raise refuse(str(problem)) from problem


def drawn_from(axis: Axis) -> Axis:
    """Turn an axis of listed values into a random choice among them."""
    if isinstance(axis[0].value, Distribution):
        return axis
    return [replace(axis[0], value=Choice([override.value for override in axis]), is_swept=True)]


def too_large(sizes: Mapping[str, int], places: Iterable[str]) -> RlrunError:
    """Build the error for a sweep with too many points. `sizes` has the number of values on each axis."""
    total = math.prod(sizes.values())
    factors = " x ".join(f"{size:,} of {name}" for name, size in sizes.items()) if total < 10**30 else ", ".join(sizes)
    message = (
        f"The sweep has more than {MAX_POINTS:,} points: {factors} ({' and '.join(dict.fromkeys(places))}). "
        f"Use fewer values, or draw some at random with {SWEEP}.samples."
    )
    return RlrunError(error("sweep-too-large", message, *(key for name in sizes for key in name.split(" with "))))


def from_submitit(override: str) -> str:
    """Translate an override for Hydra's submitit launcher. Any other is returned unchanged."""
    key, equals, value = override.lstrip("+").partition("=")
    if key == "hydra/launcher" and equals:
        return f"launcher={_SUBMITIT_LAUNCHERS.get(value, value)}"
    if not (key.startswith("hydra.launcher.") and equals):
        return override
    name, dot, inner = key.removeprefix("hydra.launcher.").partition(".")
    unit = _SUBMITIT_UNITS.get(name, "") if value.isdigit() else ""
    return f"{_SUBMITIT_KEYS.get(name, f'launcher.{name}')}{dot}{inner}={value}{unit}"


def _split(axis: Axis) -> list[Axis]:
    """Split `optim={lr:1,adam_eps:2}` into two overrides, which leave the other keys of `optim` alone."""
    first = axis[0]
    if first.is_swept or not isinstance(first.value, dict):
        return [axis]
    return [[Override(key, value)] for key, value in keys.flatten(first.value, first.key)]


def _swept(parsed: hydra_types.Override, typed: str, template: Override, catalog: Catalog) -> Axis:
    """Return a swept override's axis. Raises a ValueError whose text follows the override in a sentence."""
    sweep = parsed.value()
    if isinstance(sweep, hydra_types.IntervalSweep):
        return [replace(template, value=_interval(sweep, template))]
    tags = sweep.tags if isinstance(sweep, hydra_types.Sweep) else set()
    if "log" in tags:
        raise ValueError("has the tag `log`, which only an interval takes, as in tag(log,interval(1e-6,1e-4)).")
    if isinstance(sweep, hydra_types.RangeSweep) and (size := _range_size(sweep)) > MAX_POINTS:
        raise too_large({template.key: size}, [template.where])
    values = (
        sweep.filter(catalog.options(template.key)) if isinstance(sweep, hydra_types.Glob) else parsed.sweep_iterator()
    )
    listed = [hydra_types.Override._convert_value(value) for value in itertools.islice(values, MAX_POINTS + 1)]
    if not listed:
        raise ValueError("has no values.")
    # A plain list keeps each value as it was typed, which matters where `1.10` is text.
    words = typed.split(",")
    texts = words if len(words) == len(listed) and "(" not in typed else [None] * len(listed)
    axis = [_with_value(template, *pair) for pair in zip(listed, texts, strict=True)]
    return drawn_from(axis) if "random" in tags else axis


def _range_size(sweep: hydra_types.RangeSweep) -> int:
    if sweep.step == 0:
        raise ValueError("has a step of 0.")
    try:
        start, stop, step = (Fraction(str(number)) for number in (sweep.start, sweep.stop, sweep.step))
    except ValueError as problem:
        raise ValueError("has infinitely many values. Give it finite numbers.") from problem
    return math.ceil((stop - start) / step)


def _interval(sweep: hydra_types.IntervalSweep, template: Override) -> Interval:
    assert sweep.start is not None
    assert sweep.end is not None
    if template.is_group or (keys.takes_text(template.key) and template.key in keys.FIELDS):
        raise ValueError("would draw numbers for a name. List the names.")
    if unknown := sorted(sweep.tags - _TAGS):
        raise ValueError(f"has the tag `{unknown[0]}`. An interval is uniform, or log-uniform with the tag `log`.")
    if not -math.inf < sweep.start < sweep.end < math.inf:
        raise ValueError("must go from a lower number to a higher one, both finite.")
    if "log" in sweep.tags and sweep.start <= 0:
        raise ValueError("is log-uniform, so it must start above 0.")
    if keys.takes_whole_number(template.key):
        if math.ceil(sweep.start) == math.ceil(sweep.end):
            raise ValueError("holds no whole number.")
        return Interval(math.ceil(sweep.start), math.ceil(sweep.end), "log" in sweep.tags)
    return Interval(sweep.start, sweep.end, "log" in sweep.tags)


def _with_value(template: Override, value: Any, typed: str | None) -> Override:
    is_group = template.is_group and not isinstance(value, dict)
    if not isinstance(value, str) and (is_group or (keys.takes_text(template.key) and isinstance(value, int | float))):
        value = format_value(value) if typed is None else typed.strip()
    value = re.sub(r"\.ya?ml$", "", value) if is_group else value
    return Override(template.key, value, is_group, template.is_swept, template.where)


def _reads_as_non_text(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return word.lower() in ("true", "false", "null")
    return True
