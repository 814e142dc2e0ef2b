"""Reading a sweep's file, in rlrun's form or in Hydra's."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlrun.config import keys, overrides
from rlrun.config.catalog import GROUPS, SWEEP, Catalog
from rlrun.config.distributions import Choice
from rlrun.config.layers import REMOVED, Layer, Rank, unknown_keys
from rlrun.config.overrides import Axis, Override, drawn_from, format_value, parse_axis
from rlrun.config.sweep import economy
from rlrun.config.sweep.design import Design, Table, columns, crossed, paired, row_of, seeds
from rlrun.config.yaml_file import read_yaml
from rlrun.findings import Finding, RlrunError, did_you_mean, error, note

SAMPLING = ("samples", "sample_seed")
HEADINGS = ("grid", "paired", "points", "random", *SAMPLING, "seeds", *economy.NAMES, "fixed", "defaults")
_HYDRA_AXES = "hydra.sweeper.params."


def read_sweep(name: str, catalog: Catalog, extended_by: Sequence[Path] = ()) -> Design:
    path = catalog.require(SWEEP, name, f" (in {extended_by[-1]})" if extended_by else "")
    if path in extended_by:
        raise RlrunError(error("bad-defaults", f"{path} includes itself. To extend a sweep, use another name."))
    file = _SweepFile(path, catalog)
    design = file.design()
    for parent in reversed(file.parents):
        design = read_sweep(parent, catalog, [*extended_by, path]).under(design)
    return design


class _SweepFile:
    """One parsed sweep file, without the sweeps that it extends."""

    def __init__(self, path: Path, catalog: Catalog) -> None:
        self._path, self._where, self._catalog = path, f"in {path}", catalog
        self._tables: list[Table] = []
        self._points: Table = []
        self._fixed: list[Override] = []
        self._settings: dict[str, Axis] = {}
        self._notes: list[Finding] = []
        self.parents: list[str] = []
        """The sweeps that it extends."""
        for heading, body in read_yaml(path).content.items():
            # A heading whose lines are all commented out reads as null.
            if body is not None or not (heading in (*HEADINGS, "hydra") or keys.is_section(str(heading))):
                self._read(str(heading), body)

    def design(self) -> Design:
        # A fixed value is what a point has if it says nothing else.
        defaults = {override.key: override for override in self._fixed if override.key in columns(self._points)}
        self._points[:] = [defaults | row for row in self._points]
        tables = [*([row_of([one])] for one in self._fixed if one.key not in defaults), *self._tables]
        if not tables and not self.parents:
            raise self._refuse("sweeps nothing. Start with `grid:`, and under it `algorithm.group_size: [8, 16]`.")
        for key, times in Counter(key for table in tables for key in columns(table)).items():
            if times > 1:
                raise self._refuse(f"gives {key} twice. Keep it under one heading.", key)
        self._check([override for table in tables for row in table for override in row.values()])
        return Design().under(Design.of(tables, self._settings, self._notes))

    def _read(self, heading: str, body: Any) -> None:
        if heading == "grid":
            self._tables += [crossed(self._axis(key, values)) for key, values in self._lines(heading, body)]
        elif heading == "paired":
            for block in _as_list(body):
                axes = [self._axis(key, values) for key, values in self._lines(heading, block)]
                if len(axes) < 2:
                    raise self._refuse("pairs fewer than two keys. Put them together under `paired:`, with no dashes.")
                self._tables.append(paired(axes))
        elif heading == "points":
            self._read_points(body)
        elif heading == "random":
            axes = [self._axis(key, values) for key, values in self._lines(heading, body)]
            self._tables += [crossed(drawn_from(axis)) for axis in axes]
        elif heading in (*SAMPLING, *economy.NAMES):
            self._settings[heading] = self._one_or_grammar(heading, body)
        elif heading == "seeds":
            self._tables.append(crossed(seeds(self._one_or_grammar(heading, body))))
        elif heading == "fixed":
            self._fixed += [self._override(key, value) for key, value in self._lines(heading, body)]
        elif heading == "defaults":
            for entry in _as_list(body):
                self._read_default(entry)
        else:
            self._read_hydra_form(heading, body)

    def _read_points(self, body: Any) -> None:
        if not isinstance(body, list) or not body:
            raise self._refuse("must list its `points:`, each as `- {KEY: VALUE, KEY: VALUE}`.")
        for point in body:
            lines = self._lines("points", point or {})
            self._points.append(row_of(self._override(key, value, is_swept=True) for key, value in lines))
        if any(self._points):
            self._tables.append(self._points)

    def _read_default(self, entry: Any) -> None:
        if not isinstance(entry, dict):
            if entry != "_self_":
                self.parents.append(str(entry).removeprefix(f"/{SWEEP}/"))
            return
        for key, option in entry.items():
            group = str(key).rpartition(" ")[2].lstrip("/")
            if group == "hydra/sweeper" and option != "basic":
                raise self._refuse(f"asks for Hydra's {option} sweeper. rlrun has grids, and `random:` samples.")
            if group == "hydra/launcher" or not group.startswith("hydra/"):
                self._fixed.append(self._override(group, option))

    def _read_hydra_form(self, heading: str, body: Any) -> None:
        """Read Hydra's form, where axes are under `hydra.sweeper.params` and any key of a run is fixed."""
        start = heading.partition(".")[0]
        if not (start == "hydra" or keys.is_section(start) or self._catalog.is_group(start)):
            hint = did_you_mean(heading, HEADINGS) or f" The headings are {', '.join(HEADINGS)}."
            raise self._refuse(f"has the heading `{heading}:`, which a sweep does not.{hint}")
        for key, value in keys.flatten(body, heading):
            if key.startswith(_HYDRA_AXES):
                self._tables.append(crossed(self._axis(key.removeprefix(_HYDRA_AXES), value)))
            elif not key.startswith("hydra.") or key.startswith("hydra.launcher."):
                if isinstance(value, list) and key in keys.FIELDS and not keys.takes_text(key):
                    raise self._refuse(f"gives {key} several values. To sweep them, indent it under `grid:`.", key)
                self._fixed.append(self._override(key, value))
            elif key.startswith("hydra.sweeper.") and value and key != "hydra.sweeper.max_batch_size":
                raise self._refuse(f"sets {key}. Of the sweeper's keys rlrun reads the axes under `params:`.", key)
            elif key != "hydra.mode" and value:
                self._notes.append(note("hydra-key-not-used", f"{key} ({self._where}) is not used.", key))

    def _lines(self, heading: str, body: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(body, dict):
            raise self._refuse(f"must have `KEY: VALUE` lines under `{heading}:`, with a space after each colon.")
        for key, value in keys.flatten(body):
            if key in HEADINGS:
                raise self._refuse(f"has `{key}:` under `{heading}:`. It belongs at the start of a line.")
            yield key, value

    def _axis(self, key: str, values: Any) -> Axis:
        if values == [] or (values is None and not key.startswith("~")):
            raise self._refuse(f"gives {key} no values. List them as [A, B]; null alone is [null].", key)
        if isinstance(values, list):
            return [self._override(key, value, is_swept=True) for value in values]
        return self._one_or_grammar(key, values)

    def _one_or_grammar(self, key: str, value: Any) -> Axis:
        if isinstance(value, str):
            text = re.sub(r"(?<=[,(])\s+", " ", value.strip())  # It may be folded, or pasted from a web page.
            return parse_axis(f"{key}={text}", self._catalog, multirun=True, where=self._where)
        return [self._override(key, value)]

    def _override(self, key: str, value: Any, *, is_swept: bool = False) -> Override:
        if key.startswith("~"):
            return Override(key[1:], REMOVED, where=self._where)
        key = key.lstrip("+")
        is_option = self._catalog.is_group(key) and not isinstance(value, dict)
        if is_option or overrides.from_submitit(f"{key}=") != f"{key}=":
            (override,) = parse_axis(f"{key}={format_value(value)}", self._catalog, where=self._where)
            return replace(override, is_swept=is_swept)
        return Override(key, value, is_swept=is_swept, where=self._where)

    def _check(self, overrides: Sequence[Override]) -> None:
        """Check the keys and options once for the file, rather than for each point."""
        if any(override.key.partition(".")[0] == SWEEP for override in overrides):
            raise self._refuse("sets `sweep`. To extend another sweep, name it under `defaults:`.")
        values = {override.key: override.value for override in overrides if not override.is_group}
        if unknown := list(unknown_keys(Layer(Rank.COMMAND_LINE, self._where, values), GROUPS)):
            raise RlrunError(*unknown)
        for override in overrides:
            options = override.value.values if isinstance(override.value, Choice) else [override.value]
            for option in options:
                if override.is_group and (override.key, option) != ("experiment", "null"):
                    self._catalog.check(override.key, str(option), f" ({self._where})")

    def _refuse(self, problem: str, *about: str) -> RlrunError:
        return RlrunError(error("bad-sweep", f"{self._path} {problem}", *about))


def _as_list(body: Any) -> list[Any]:
    return body if isinstance(body, list) else [body]
