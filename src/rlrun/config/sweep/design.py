"""What a sweep varies, before it is expanded: tables whose product is its points."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rlrun.config import keys
from rlrun.config.distributions import Distribution
from rlrun.config.layers import REMOVED, replaces
from rlrun.config.overrides import MAX_POINTS, Axis, Override, Repeat, too_large
from rlrun.findings import Finding, RlrunError, count, error, note

SEED = "run.seed"

Row = dict[str, Override]
Table = list[Row]
"""A grid's axis is a table of one column, paired axes have several, and a fixed setting has one row."""


@dataclass(frozen=True)
class Design:
    """An unexpanded sweep: its tables, its axes and its settings."""

    tables: Sequence[Table] = ()
    axes: Sequence[str] = ()
    """The keys that tell points apart, in the order of a run's name. A pinned one is still among them."""
    settings: Mapping[str, Axis] = field(default_factory=dict)
    """Those of the whole sweep that are given, such as `samples` or `halving`."""
    findings: Sequence[Finding] = ()

    @classmethod
    def of(cls, tables: Sequence[Table], settings: Mapping[str, Axis], findings: Sequence[Finding]) -> Design:
        swept = (key for table in tables for row in table for key, override in row.items() if override.is_swept)
        return cls(tables, list(dict.fromkeys(swept)), settings, findings)

    def distributions(self) -> Row:
        return {key: first for table in self.tables for key, first in table[0].items() if is_drawn(first)}

    def under(self, top: Design) -> Design:
        """Merge `top` over this design. Each key of `top` is removed from this design, wherever it is."""
        given = {key: override for table in top.tables for row in table for key, override in row.items()}
        tables: list[Table] = []
        findings = [*self.findings, *top.findings]
        for table in self.tables:
            replaced = [key for key in columns(table) if any(_replaces(other, key) for other in given.values())]
            rest = _without(table, replaced) if replaced else table
            if any(rest):
                tables.append(rest)
            if replaced and len(table) > 1 and len(columns(table)) > 1:
                findings += _unpaired(table, rest, replaced, top)
        tables += [
            [_mark_removals_as_swept(row, self) for row in table] if len(table) == 1 else table for table in top.tables
        ]
        # Repeats of one setting stay together.
        axes = sorted(dict.fromkeys([*self.axes, *top.axes]), key=lambda key: key == SEED)
        place = {key: number for number, key in enumerate(axes)}
        tables.sort(key=lambda table: min(place.get(key, -1) for key in columns(table)))
        return Design(tables, axes, {**self.settings, **top.settings}, findings)


def columns(table: Table) -> list[str]:
    return list(dict.fromkeys(key for row in table for key in row))


def is_drawn(override: Override) -> bool:
    return isinstance(override.value, Distribution)


def row_of(overrides: Iterable[Override]) -> Row:
    """Index overrides by key. A mapping, as in `optim={lr:1,adam_eps:2}`, stands for the keys in it."""
    row: Row = {}
    for override in overrides:
        if isinstance(override.value, dict) and override.value:
            inner = keys.flatten(override.value, override.key)
            row |= {key: replace(override, key=key, value=value) for key, value in inner}
        else:
            row[override.key] = override
    return row


def crossed(axis: Axis) -> Table:
    return [row_of([override]) for override in axis]


def paired(axes: Sequence[Axis]) -> Table:
    """Zip axes into one table: the first values together, then the second, and so on."""
    names, where = [axis[0].key for axis in axes], axes[0][0].where
    if drawn := [axis[0].key for axis in axes if is_drawn(axis[0])]:
        message = f"{drawn[0]} is drawn at random, so it cannot be paired ({where}). List its values."
        raise RlrunError(error("bad-sweep", message, *drawn))
    if len({len(axis) for axis in axes}) > 1:
        lengths = " and ".join(f"{axis[0].key} has {count(len(axis), 'value')}" for axis in axes)
        message = f"Paired axes must be equally long, but {lengths} ({where}). Repeat a value for each pair it is in."
        raise RlrunError(error("bad-sweep", message, *names))
    return [row_of(values) for values in zip(*axes, strict=True)]


def seeds(axis: Axis) -> Axis:
    """Return the axis of `run.seed`. One number says how many seeds there are; anything else lists them."""
    first = axis[0]
    if first.is_swept:
        values = [override.value for override in axis]
    elif isinstance(first.value, list) and first.value:
        values = first.value
    elif (number := whole_number(axis, least=1)) <= MAX_POINTS:
        values = [Repeat(repeat) for repeat in range(number)]
    else:
        raise too_large({SEED: number}, [first.where])
    return [Override(SEED, value, is_swept=True, where=first.where) for value in values]


def whole_number(axis: Axis, *, least: int) -> int:
    key, value = axis[0].key, axis[0].value
    if type(value) is float and value.is_integer():
        value = int(value)
    if len(axis) > 1 or type(value) is not int or value < least:
        shown = "random" if is_drawn(axis[0]) else ",".join(override.text.partition("=")[2] for override in axis[:4])
        message = f"{key} is {shown} ({axis[0].where}), but must be one whole number, at least {least}, such as 3."
        raise RlrunError(error("bad-sweep", message, key))
    return value


def _replaces(override: Override, key: str) -> bool:
    """Tell whether an override cancels `key`. An option, as in `model=tiny`, cancels no key of its section."""
    return override.key == key if override.is_group else replaces(override.key, key)


def _mark_removals_as_swept(row: Row, below: Design) -> Row:
    """Mark a `~KEY` as swept if the sweep below sets that key, so that it is not reported as a typo."""
    own = {key for table in below.tables for key in columns(table)}
    undone = {key for key, override in row.items() if key in own and override.value in (None, REMOVED)}
    return row | {key: replace(row[key], is_swept=True) for key in undone}


def _without(table: Table, replaced: Sequence[str]) -> Table:
    rows = ({key: override for key, override in row.items() if key not in replaced} for row in table)
    return list({frozenset(override.text for override in row.values()): row for row in rows}.values())


def _unpaired(table: Table, rest: Table, replaced: Sequence[str], top: Design) -> list[Finding]:
    together = columns(table)
    if any(set(together) <= set(columns(other)) for other in top.tables):
        return []
    where = next(override.where for row in table for override in row.values())
    message = f"{', '.join(together)} go together {where}, but {' and '.join(replaced)} now "
    message += "goes by itself." if len(replaced) == 1 else "go by themselves."
    if any(rest):
        verb = "differs" if len(rest) == 1 else "differ"
        message += f" Of the {len(table)} combinations there, {len(rest)} still {verb}."
    if any(key in top.axes for key in replaced):
        message += f" For new pairs, give each of these keys its values, and add sweep.paired={','.join(together)}."
    return [note("pairing-replaced", message, *replaced)]
