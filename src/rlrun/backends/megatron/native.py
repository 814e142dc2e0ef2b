"""Native keys against the flags of Megatron's parser: the recorded ones, or those that `rlrun doctor` read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from rlrun.backends.flag_checks import Table, check_value, dashed, out_of_place
from rlrun.backends.flag_table import Flag, read_table
from rlrun.backends.megatron import flags
from rlrun.backends.owners import Owners
from rlrun.config.schema import Run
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


_SYNONYMS = {
    name: flags.RIVALS[name]
    for name in ("model-temperature", "temperature", "top_p", "model-parallel-size", "checkpoint-activations")
}


def key_of(name: str) -> str:
    return f"native.megatron.{name}"


@cache
def known_flags(installed: Installed | None) -> Mapping[str, Flag]:
    return read_table("\n".join(installed.tables["flags"]) if installed else TABLE.read_text())


def owners_of(run: Run, steps: int) -> Owners:
    return Owners(run, lambda run: flags.run_flags(run, steps, Path()), flags.RIVALS, _SYNONYMS)


def check(owners: Owners, installed: Installed | None) -> Iterator[Finding]:
    run = owners.run
    title = f"your Megatron {installed.version or ''}".strip() if installed else f"Megatron {RECORDED}"
    table = Table(known_flags(installed), title, bool(installed) or run.backend.version == RECORDED)
    for name, value in run.native_args.items():
        if refusal := out_of_place(owners, name):
            yield refusal
        elif name in table.flags:
            yield from check_value(table, key_of(name), table.flags[name], value)
        # An older checkout need not have a flag that a preset leaves out, but a misspelt one would leave out nothing.
        elif value is not False or name not in known_flags(None):
            yield _unknown(owners, table, name, is_installed=bool(installed))
    if installed and not run.backend.entrypoint:
        yield from owners.lacking(title, f"Megatron {RECORDED}", lambda name: name not in table.flags)


def _unknown(owners: Owners, table: Table, name: str, *, is_installed: bool) -> Finding:
    key, meant, entrypoint = key_of(name), _meant(name, table), owners.run.backend.entrypoint
    lacks = f"{key} is not a flag of {table.title}."
    if meant:
        lacks += f" It is now --{meant}." if name in MOVED else f" Did you mean {key_of(meant)}?"
    # argparse cannot be given a name that has its dashes already.
    if (entrypoint or not table.is_the_runs) and not name.startswith("-"):
        return note("unverified-key", f"{lacks} Check that {entrypoint or 'your version'} has it.", key)
    if name in MOVED:
        return error("moved-key", f"{lacks} {owners.instead(name, meant)}", key)
    doctor = "" if is_installed else " `rlrun doctor` reads the flags of a fork or another version."
    return error("unknown-key", f"{lacks} Megatron would refuse it.{doctor} {owners.instead(name, meant)}", key)


def _meant(name: str, table: Table) -> str | None:
    if (spelt := dashed(name)) in MOVED:
        return MOVED[spelt] if MOVED[spelt] in table.flags else None
    # An older checkout has the old name.
    return next((old for old, new in MOVED.items() if new == spelt and old in table.flags), None) or table.nearest(name)
