"""What holds for the native keys of any framework that takes argparse's flags."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rlrun.backends.fixes import assignment, meant
from rlrun.backends.flag_table import Flag
from rlrun.backends.owners import Owners
from rlrun.config.overrides import format_value
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, error, note


class Table(NamedTuple):
    flags: Mapping[str, Flag]
    title: str
    is_the_runs: bool
    """Whether these are known to be the flags of the very framework that will run."""

    def nearest(self, name: str) -> str | None:
        return next(iter(difflib.get_close_matches(dashed(name), self.flags, n=1, cutoff=0.75)), None)


def dashed(name: str) -> str:
    return name.lstrip("-").lower().replace("_", "-")


def out_of_place(owners: Owners, name: str) -> Finding | None:
    """For a key that the Run decides, or one that no parser could have."""
    flag, dot, inner = name.partition(".")
    if dot:
        key = owners.key(flag)
        message = f"""{key} takes text, not a mapping. For JSON, quote it: {key}='{{"{inner}": ...}}'"""
        return error("bad-value", message, owners.key(name))
    if "_" not in name and owners.of(name) is None:
        return None
    # False only leaves a flag out, which undoes nothing unless the Run writes that flag.
    if owners.run.native_args[name] is False and all(setting.name != name for setting in owners.written):
        return None
    return owners.taken(name) or owners.taken(name, name.replace("_", "-"))


def check_value(table: Table, key: str, flag: Flag, value: NativeValue) -> Iterator[Finding]:
    """False leaves any flag out."""
    if value is False or not (wanted := flag.objection(value)):
        return
    message = f"{key} is {format_value(value)}, but in {table.title} it takes {wanted}."
    # Other versions add choices; they do not change types.
    if table.is_the_runs or flag._replace(choices=()).objection(value):
        fix = assignment(key, meant(value, lambda guess: not flag.objection(guess), flag.choices))
        yield error("bad-value", f"{message} Use {fix}.", key)
    else:
        yield note("unverified-value", f"{message} Check that your version has this choice.", key)
