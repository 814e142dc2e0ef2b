"""Native keys against the flags of Megatron's parser: the recorded ones, or those that `rlrun doctor` read."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rlrun.backends.flag_table import Flag, read_table
from rlrun.backends.mapping import Setting, nested_flags, taken_native_keys
from rlrun.backends.megatron import flags
from rlrun.config.overrides import spell
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, error, note
from rlrun.probe.installs import Installed

RECORDED = "0.21.0"
TABLE = Path(__file__).with_name(f"flags-{RECORDED}.txt")

MOVED: Mapping[str, str | None] = {
    "env-config": flags.ENV_CONFIG,
    "rl-offload-inference-model-weights-when-idle": "rl-offload-inference-model-weights",
    "no-rl-offload-inference-model-weights-when-idle": "no-rl-offload-inference-model-weights",
    "hybrid-context-parallel": "dynamic-context-parallel",
    "create-all-gather-group": "create-separate-param-all-gather-groups",
    "initialize-socket-comms": None,
    "tokenizer-hf-include-special-tokens": None,
    "no-weight-decay-cond-type": None,
}
"""Flags of older versions and of Megatron's example scripts, with their names today; None where one is gone."""


class Table(NamedTuple):
    flags: Mapping[str, Flag]
    title: str
    is_the_users: bool
    """Whether it is known to be that of the Megatron that will run."""


def key_of(name: str) -> str:
    return f"native.megatron.{name}"


@cache
def known_flags(installed: Installed | None) -> Mapping[str, Flag]:
    return read_table("\n".join(installed.tables["flags"]) if installed else TABLE.read_text())


def check(run: Run, settings: Sequence[Setting], installed: Installed | None) -> Iterator[Finding]:
    taken = [*taken_native_keys(run, settings, flags.RIVALS), *nested_flags(run)]
    yield from taken
    title = f"your Megatron {installed.version or ''}".strip() if installed else f"Megatron {RECORDED}"
    table = Table(known_flags(installed), title, bool(installed) or run.backend.version == RECORDED)
    owners = {**flags.RIVALS, **{setting.name: setting.keys[0] for setting in settings}}
    refused = {finding.keys[0] for finding in taken}
    for name, value in run.own_native.items():
        if value is False or key_of(name) in refused:
            continue
        if name in table.flags:
            yield from _bad_value(run, table, name, value)
        else:
            yield _unknown(run, table, name, value, owners)
    if installed and not run.backend.entrypoint:
        yield from _too_old(table, settings)


def _unknown(run: Run, table: Table, name: str, value: NativeValue, owners: Mapping[str, str]) -> Finding:
    key, meant = key_of(name), _meant(name, table)
    if meant and meant in owners:
        hint, instead = f" --{meant} is, and {owners[meant]} decides it.", ""
    else:
        hint, instead = (f" --{meant} is.", f" {key_of(meant)}={spell(value)}") if meant else ("", "")
    lacks = f"--{name} is not a flag of {table.title}.{hint}"
    # argparse cannot be given a name that has its dashes already.
    if (run.backend.entrypoint or not table.is_the_users) and not name.startswith("-"):
        return note("unverified-key", f"{lacks} Check that {run.backend.entrypoint or 'your version'} has it.", key)
    fix = f"Write{instead} {key}=false."
    if name in MOVED:
        return error("moved-key", f"{lacks} {fix}", key)
    doctor = (
        "" if table.flags is not known_flags(None) else " `rlrun doctor` reads the flags of a fork or another version."
    )
    return error("unknown-key", f"{lacks}{doctor} {fix}", key)


def _meant(name: str, table: Table) -> str | None:
    dashed = name.lstrip("-").replace("_", "-")
    if dashed in MOVED:
        return MOVED[dashed] if MOVED[dashed] in table.flags else None
    # An older checkout has the old name.
    old_names = [old for old, new in MOVED.items() if new == dashed and old in table.flags]
    return next(iter(old_names or difflib.get_close_matches(dashed.lower(), table.flags, n=1, cutoff=0.75)), None)


def _bad_value(run: Run, table: Table, name: str, value: NativeValue) -> Iterator[Finding]:
    flag, key = table.flags[name], key_of(name)
    if not (wanted := flag.objection(value)):
        return
    message = f"{key} is {spell(value)}, but in {table.title} it takes {wanted}."
    # Other versions add choices; they do not change types.
    if not (table.is_the_users or flag._replace(choices=()).objection(value)):
        yield note("unverified-value", f"{message} Check that your version has this choice.", key)
    else:
        nearest = difflib.get_close_matches(str(value), flag.choices, n=1, cutoff=0)
        fix = nearest[0] if nearest else "true" if flag.kind == "switch" and value else "false"
        yield error("bad-value", f"{message} Use {key}={fix}.", key)


def _too_old(table: Table, settings: Sequence[Setting]) -> Iterator[Finding]:
    for name, value, keys in settings:
        if value is not None and value is not False and name not in table.flags:
            message = f"{keys[0]} becomes --{name}, which {table.title} does not have. Megatron {RECORDED} has it."
            yield error("unsupported", message, keys[0], "backend.checkout")
