"""From a command line, and the sweep that it names, to points. One run is a sweep of one point."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rlrun.config.catalog import SWEEP, Catalog
from rlrun.config.distributions import distinct_samples
from rlrun.config.overrides import MAX_POINTS, Axis, Override, parse_overrides, too_large
from rlrun.config.sweep import economy
from rlrun.config.sweep.design import SEED, Design, Table, columns, crossed, paired, row_of, seeds, whole_number
from rlrun.config.sweep.file import SAMPLING, read_sweep
from rlrun.findings import Finding, RlrunError, count, did_you_mean, error, note

SETTINGS = tuple(f"{SWEEP}.{name}" for name in ("paired", "seeds", *SAMPLING, *economy.NAMES))
"""The headings of a sweep's file that can be typed too."""


@dataclass(frozen=True)
class Sweep:
    """An expanded sweep, whose points are the product of its tables."""

    name: str | None
    """The option of `sweep=`."""
    tables: Sequence[Table]
    axes: Sequence[str]
    """The keys that a run is named after."""
    varied: Sequence[str]
    """The axes that are not the same at every point."""
    findings: Sequence[Finding]
    economy: economy.Economy

    def points(self) -> Iterator[list[Override]]:
        """Yield each point's overrides. The last table changes fastest."""
        for rows in itertools.product(*self.tables):
            yield [override for row in rows for override in row.values()]


def expand(texts: Sequence[str], catalog: Catalog, *, multirun: bool = False) -> Sweep:
    multirun = multirun or any(re.match(rf"\+*{SWEEP}(\.|=(?!null$))", text) for text in texts)
    typed = parse_overrides(texts, catalog, multirun=multirun)
    axes = {axis[0].key: axis for axis in typed.axes}
    name = _name(axes.pop(SWEEP, []))
    design = _typed_design(axes, typed.findings)
    draws = bool(design.distributions())
    if name:
        in_file = read_sweep(name, catalog)
        design, draws = in_file.under(design), draws or bool(in_file.distributions())
    if not draws and (given := next((design.settings[name][0] for name in SAMPLING if name in design.settings), None)):
        message = (
            f"{given.key} is set {given.where}, but nothing is drawn at random. "
            "Give a key a distribution, such as 'optim.lr=tag(log,interval(1e-6,1e-4))'."
        )
        raise RlrunError(error("bad-sweep", message, given.key))
    tables, findings = _with_samples(design)
    findings += _rounding_errors(tables)
    differing = {key for table in tables for key in columns(table) if _differs(key, table)}
    varied = [key for key in design.axes if key in differing]
    return Sweep(name, tables, design.axes, varied, findings, economy.Economy.of(design.settings))


def _name(axis: Axis) -> str | None:
    if axis and (len(axis) > 1 or not isinstance(axis[0].value, str) or not axis[0].value):
        raise RlrunError(error("bad-override", f"{SWEEP}= takes one name; `rlrun list sweep` shows them.", SWEEP))
    return axis[0].value if axis and axis[0].value != "null" else None


def _typed_design(axes: dict[str, Axis], findings: Sequence[Finding]) -> Design:
    settings = {key: axes.pop(key) for key in list(axes) if key.startswith(f"{SWEEP}.")}
    for key in settings:
        if key not in SETTINGS:
            hint = did_you_mean(key, SETTINGS) or f" A sweep's keys are {', '.join(SETTINGS)}."
            raise RlrunError(error("unknown-key", f"{key} is not a key (on the command line).{hint}", key))
    if repeats := settings.get(f"{SWEEP}.seeds"):
        if SEED in axes:
            raise RlrunError(error("bad-sweep", f"{SWEEP}.seeds and {SEED} both give the seeds. Drop one.", SEED))
        axes[SEED] = seeds(repeats)
    together = _paired_keys(settings.get(f"{SWEEP}.paired", []), axes)
    tables = [
        paired([axes[other] for other in together]) if key in together else crossed(axis)
        for key, axis in axes.items()
        if key not in together[1:]
    ]
    return Design.of(tables, {key.removeprefix(f"{SWEEP}."): axis for key, axis in settings.items()}, findings)


def _paired_keys(listed: Axis, axes: dict[str, Axis]) -> list[str]:
    """Return the keys that `sweep.paired` lists, with or without brackets."""
    names = [str(name) for one in listed for name in (one.value if isinstance(one.value, list) else [one.value])]
    for name in names:
        if name not in axes:
            hint = did_you_mean(name, axes) or f" Add {name}=A,B."
            message = f"{SWEEP}.paired names {name}, which has no values on the command line.{hint}"
            raise RlrunError(error("bad-sweep", message, name))
    if listed and len(set(names)) < 2:
        raise RlrunError(error("bad-sweep", f"{SWEEP}.paired takes two keys or more, as in {SWEEP}.paired=KEY,KEY."))
    return list(dict.fromkeys(names))


def _with_samples(design: Design) -> tuple[list[Table], list[Finding]]:
    """Return the tables, with one of samples in place of the distributions. Refuses too many points first."""
    drawn, findings = design.distributions(), list(design.findings)
    tables = [table for table in design.tables if drawn.keys().isdisjoint(table[0])]
    sizes = {" with ".join(columns(table)): len(table) for table in tables if len(table) > 1}
    if drawn and "samples" not in design.settings:
        first = next(iter(drawn.values()))
        message = f"{first.key} is drawn at random ({first.where}), but nothing says how often."
        fix = [f"{SWEEP}.samples=8"]
        raise RlrunError(error("bad-override", message, first.key, fix=fix, otherwise="list its values"))
    wanted = whole_number(design.settings["samples"], least=1) if drawn else 1
    if math.prod(map(len, tables)) * wanted > MAX_POINTS:
        places = (one.where for table in design.tables for one in table[0].values() if one.is_swept)
        raise too_large(sizes | ({" with ".join(drawn): wanted} if drawn else {}), places)
    if not drawn:
        return tables, findings

    seed = whole_number(design.settings["sample_seed"], least=0) if "sample_seed" in design.settings else 0
    stream = distinct_samples({key: override.value for key, override in drawn.items()}, seed)
    samples = [
        row_of(replace(drawn[key], value=value) for key, value in sample.items())
        for sample in itertools.islice(stream, wanted)
    ]
    if len(samples) < wanted:
        message = f"{wanted:,} samples of {', '.join(drawn)} were asked for, but they have only"
        findings.append(note("few-samples", f"{message} {count(len(samples), 'combination')}.", *drawn))
    tables.insert(next(n for n, table in enumerate(design.tables) if table[0].keys() & drawn.keys()), samples)
    return tables, findings


def _rounding_errors(tables: Sequence[Table]) -> Iterator[Finding]:
    """Report the rounding errors of Hydra's `range`: 0.30000000000000004 is another run than 0.3."""
    for table in tables:
        swept = (one for row in table for one in row.values() if one.is_swept and isinstance(one.value, float))
        for override in swept:
            meant = float(f"{override.value:.12g}")
            if meant != override.value and meant == float(f"{override.value:.15g}"):
                message = (
                    f"{override.text} ({override.where}) is not the same run as {meant}. A range of fractions "
                    "gathers rounding errors, and may reach its end. List the values instead."
                )
                yield note("inexact-range", message, override.key)
                break


def _differs(key: str, table: Table) -> bool:
    texts = (row[key].text if key in row else None for row in table)
    first = next(texts)
    return any(text != first for text in texts)
