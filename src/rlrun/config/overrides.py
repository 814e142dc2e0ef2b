"""The command line's overrides, in Hydra's grammar, and the points of the sweep that they span."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser import types as hydra_types
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rlrun.config import keys, secrets, submitit_keys
from rlrun.config.catalog import Catalog
from rlrun.config.layers import REMOVED
from rlrun.findings import Finding, RlrunError, error, note

MAX_POINTS = 100_000


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    is_group: bool = False
    is_swept: bool = False

    @property
    def text(self) -> str:
        """As it would be typed."""
        return f"~{self.key}" if self.value is REMOVED else f"{self.key}={spell(self.value)}"


@dataclass(frozen=True)
class Sweep:
    axes: Sequence[Sequence[Override]]
    """For each key, the overrides that it takes in turn."""
    findings: Sequence[Finding] = ()

    def points(self) -> Iterator[tuple[Override, ...]]:
        return itertools.product(*self.axes)


def spell(value: Any) -> str:
    """A value in the override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{spell(inner)}" for name, inner in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    is_plain = re.fullmatch(r"[\w/.-]+", value, re.ASCII) and not _reads_as_non_text(value)
    return value if is_plain else hydra_types.QuotedString(value, hydra_types.Quote.single).with_quotes()


def literal(value: Any) -> Any:
    """OmegaConf would interpolate `${`, unless an odd number of backslashes precedes it."""
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def parse_overrides(texts: Sequence[str], catalog: Catalog, *, multirun: bool = False) -> Sweep:
    parser = OverridesParser.create()
    axes: dict[str, list[Override]] = {}
    findings, problems = [], list[Finding]()
    for text in texts:
        try:
            found = _split(_axis(submitit_keys.translated(text), parser, catalog, multirun))
        except RlrunError as problem:
            problems += problem.findings
            continue
        for axis in found:
            key = axis[0].key
            if axes.pop(key, axis) != axis:
                findings.append(note("repeated-key", f"{key} is given twice; the last one counts.", key))
            axes[key] = axis
    if problems:
        raise RlrunError(*problems)
    if math.prod(map(len, axes.values())) > MAX_POINTS:
        swept = [key for key, axis in axes.items() if len(axis) > 1]
        message = f"The sweep over {', '.join(swept)} has more than {MAX_POINTS:,} points. Use fewer values."
        raise RlrunError(error("sweep-too-large", message, *swept))
    return Sweep(list(axes.values()), findings)


def _split(axis: list[Override]) -> list[list[Override]]:
    """`optim={lr:1,adam_eps:2}` is two overrides, which replace no others of `optim`."""
    first = axis[0]
    if first.is_swept or not isinstance(first.value, dict):
        return [axis]
    return [[Override(key, value)] for key, value in keys.flatten(first.value, first.key)]


def _axis(text: str, parser: OverridesParser, catalog: Catalog, multirun: bool) -> list[Override]:
    name, equals, typed = text.partition("=")
    key = name.lstrip("+~")

    def refuse(problem: str) -> RlrunError:
        return RlrunError(error("bad-override", f"{text} {problem}", key))

    if leak := secrets.refusal(key, typed or None, " (on the command line)"):
        raise RlrunError(leak)
    if not equals and not text.startswith("~"):
        raise refuse("is not an override. Write KEY=VALUE, with no spaces around the `=`.")
    if key.startswith(("native.", "launcher.sbatch.")) and ".-" in key:
        raise refuse(f"names a flag with its dashes. Write {re.sub(r'[.]-+', '.', key)}.")
    is_group = catalog.is_group(key)
    try:
        parsed = parser.parse_override(text)
    except (HydraException, RecursionError) as problem:
        # Hydra wants quotes around `~`, accents and brackets, but in a path or a name they can only be text.
        if (keys.takes_text(key) or is_group) and not re.search(r"""^["'\[{]|,|\$\{""", typed):
            return [Override(key, typed, is_group)]
        cause = f": {str(problem).splitlines()[0]}" if str(problem).strip() else ""
        quoted = f"{name}={spell(typed)}"
        raise refuse(f'does not parse{cause}. If the value is text, quote it: "{quoted}"') from problem
    if parsed.package is not None:
        raise refuse("moves a group to another package, which rlrun does not do.")
    if parsed.is_delete():
        if is_group:
            raise refuse(f"would leave no {key}. Choose another with {key}=NAME.")
        return [Override(key, REMOVED)]
    if not parsed.is_sweep_override():
        return [_override(key, parsed.value(), typed, is_group)]

    if not multirun:
        quoted = f"{name}={spell(typed)}"
        raise refuse(f'has several values. Add -m to sweep over them, or quote one text: "{quoted}"')
    if parsed.is_interval_sweep():
        raise refuse("has no end of values. List them, or use range(START,STOP,STEP).")
    sweep = parsed.value()
    if isinstance(sweep, hydra_types.RangeSweep):
        if sweep.step == 0:
            raise refuse("has a step of 0.")
        # Shuffling lists every value first, which a range that is about to be refused has too many for.
        sweep.shuffle &= next(itertools.islice(sweep.range(), MAX_POINTS, None), None) is None
    values = sweep.filter(catalog.options(key)) if isinstance(sweep, hydra_types.Glob) else parsed.sweep_iterator()
    listed = [hydra_types.Override._convert_value(value) for value in itertools.islice(values, MAX_POINTS + 1)]
    if not listed:
        raise refuse("has no values.")
    # A plain list keeps each value's own spelling, which matters where `1.10` is text.
    words = typed.split(",")
    spellings = words if len(words) == len(listed) and "(" not in typed else map(spell, listed)
    return [_override(key, *pair, is_group, is_swept=True) for pair in zip(listed, spellings, strict=True)]


def _override(key: str, value: Any, typed: str, is_group: bool, *, is_swept: bool = False) -> Override:
    is_group = is_group and not isinstance(value, dict)
    if not isinstance(value, str) and (is_group or (keys.takes_text(key) and isinstance(value, int | float))):
        value = typed.strip()
    return Override(key, re.sub(r"\.ya?ml$", "", value) if is_group else value, is_group, is_swept)


def _reads_as_non_text(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return word.lower() in ("true", "false", "null")
    return True
