"""Native keys against slime's flags. slime drops a flag that it does not know without a word."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rlrun.backends.base import Facts
from rlrun.backends.flag_table import Flag, read_table
from rlrun.backends.mapping import Setting, nested_flags, taken_native_keys
from rlrun.backends.slime import flags, replacements
from rlrun.backends.slime.dialects import RECORDED, UNVERIFIED, is_recorded
from rlrun.config.overrides import literal, spell
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, error, note, warning
from rlrun.probe.installs import Installed

TABLE = Path(__file__).with_name(f"flags-{RECORDED}.txt")

NEWER_FLAGS = {
    *("use-score-centering", "qwen-gdn-implementation", "fully-async-group-prefetch-factor", "flush-cache-interval"),
    *("rollout-data-dir", "rollout-queue-online-gc", "rollout-storage-profile", "rollout-storage-declaration"),
    *("pg-loss-type", "score-centering-top-k"),
}
"""Seen in scripts for a newer slime, and so not misspellings."""

LOGGING = re.compile(
    r"(use-|disable-)?wandb|use-tensorboard|tb-|tensorboard-|(sglang-|router-)?log-(?!probs)|timing-log-"
    r"|custom-(eval-)?rollout-log-|save-debug-|dump-details|profile|memory-(snapshot|recorder)|record-memory-"
)
MEMORY_OR_SPEED = re.compile(
    r"(no-)?offload|recompute-|overlap-|optimizer-offload-|use-(distributed|precision-aware)-optimizer"
    r"|sequence-parallel|decoder-(first|last)-pipeline-|expert-tensor-parallel-|attention-backend|qwen-gdn-"
    r"|log-probs-chunk-size|balance-(data|by-flops)|update-weight-|distributed-|async-save|no-(save|load)-optim"
    r"|rollout-(data-(transport|dir)|queue-|storage-|health-check-)|use-fault-tolerance|router-"
    r"|sglang-(router-|server-concurrency|max-running-|speculative-|mamba-(radix|full-memory)-|cuda-graph-"
    r"|enable-hierarchical-cache|hicache-)"
)


class Table(NamedTuple):
    flags: Mapping[str, Flag]
    whose: str
    is_the_runs: bool
    """Whether these are the flags of the very slime that will run."""


@cache
def recorded_flags() -> Mapping[str, Flag]:
    return read_table(TABLE.read_text())


@cache
def _installed_table(installed: Installed) -> Table:
    whose = " ".join(filter(None, ["your slime", installed.version]))
    return Table(read_table(installed.tables["flags"]), whose, is_the_runs=True)


def key_of(name: str) -> str:
    return f"native.slime.{name}"


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    table = Table(recorded_flags(), f"slime {RECORDED}", is_recorded(run))
    emitted = list(flags.run_flags(run, Path()))
    if facts.installed:
        table = _installed_table(facts.installed)
        yield from _lacking(run, table, emitted)
    taken = [*taken_native_keys(run, emitted, flags.RIVALS), *nested_flags(run)]
    yield from taken
    refused = {finding.keys[0] for finding in taken}
    free = {name: value for name, value in run.own_native.items() if key_of(name) not in refused}
    unknown = [name for name in free if name not in table.flags]
    if table.is_the_runs and flags.has_own_entry_point(run):
        yield from (_unknown(run, name, table, emitted, is_installed=bool(facts.installed)) for name in unknown)
    elif unknown:
        yield _unverified(run, unknown, table)
    for name, value in free.items():
        if name in table.flags and value is not False:
            yield from _bad_value(name, value, table)
            yield from _ignored(run, name, emitted)
            if owner := replacements.RETIRED.get(name):
                message = f"Megatron has retired --{name}, and refuses it. {_hand_over(run, name, owner)}"
                yield error("moved-key", message, key_of(name), owner)


def _lacking(run: Run, table: Table, emitted: Iterable[Setting]) -> Iterator[Finding]:
    for name, value, keys in emitted:
        if name not in table.flags and value is not None and value is not False:
            message = (
                f"{keys[0]} becomes --{name}, which {table.whose} does not have and would drop in silence. "
                f"rlrun writes the flags of slime {RECORDED}; give a clone of that as backend.checkout."
            )
            if flags.has_own_entry_point(run):
                yield error("missing-flag", message, keys[0], "backend.checkout")
            else:
                yield note("missing-flag", message, keys[0], "backend.checkout")


def _unknown(run: Run, name: str, table: Table, emitted: Iterable[Setting], *, is_installed: bool) -> Finding:
    key, dashed = key_of(name), name.replace("_", "-")
    problem, outcome = f"{key} is not a flag of {table.whose}.", "slime would drop it in silence."
    if (new := replacements.MOVED.get(dashed)) and new in table.flags:
        return error("moved-key", f"{problem} It is now --{new}. {outcome} {_replace(run, name, new, emitted)}", key)
    if owner := replacements.LOOK_ALIKES.get(dashed):
        return error("unknown-key", f"{problem} {outcome} {_hand_over(run, name, owner)}", key, owner)
    if not is_installed:
        outcome += " `rlrun doctor` reads the flags of a fork or a newer slime."
    if nearest := _nearest(name, table):
        problem, fix = f"{problem} Did you mean {key_of(nearest)}?", _replace(run, name, nearest, emitted)
    else:
        fix = f"Add ~{key}." if is_installed else f"Add backend.version={UNVERIFIED} or ~{key}."
    return error("unknown-key", f"{problem} {outcome} {fix}", key)


def _unverified(run: Run, names: list[str], table: Table) -> Finding:
    hints = "".join(f" Did you mean {key_of(near)}?" for name in names if (near := _nearest(name, table)))
    advice = "" if table.is_the_runs else " `rlrun doctor` reads your slime's flags."
    message = (
        f"There is no {', '.join(f'--{name}' for name in names)} in {table.whose}. Check that "
        f"{run.backend.entrypoint or 'yours'} has each: an unknown flag is dropped in silence.{advice}{hints}"
    )
    return note("unverified-key", message, *map(key_of, names))


def _nearest(name: str, table: Table) -> str | None:
    dashed = name.lower().replace("_", "-")
    # SGLang's flags are easily copied from its own manual, without slime's prefix.
    exact = [one for one in (dashed, f"sglang-{dashed}", replacements.MOVED.get(dashed)) if one in table.flags]
    if exact or name in NEWER_FLAGS:
        return exact[0] if exact else None
    return next(iter(get_close_matches(dashed, table.flags, n=1, cutoff=0.7)), None)


def _replace(run: Run, name: str, new: str, emitted: Iterable[Setting]) -> str:
    """The fix for a native key that stands for the flag `new`."""
    owners = {**flags.RIVALS, **{setting.name: setting.keys[0] for setting in emitted}}
    if owner := owners.get(new):
        return _hand_over(run, name, owner, is_same_value=new in flags.PLAIN_RENAMES)
    return f"Write ~{key_of(name)} {key_of(new)}={spell(literal(run.own_native[name]))}."


def _hand_over(run: Run, name: str, owner: str, *, is_same_value: bool = False) -> str:
    value = run.own_native[name]
    if is_same_value or name in replacements.SAME_VALUE:
        return f"Write ~{key_of(name)} {owner}={spell(literal(value))}."
    return f"On every backend, {owner} decides that. Add ~{key_of(name)}."


def _bad_value(name: str, value: NativeValue, table: Table) -> Iterator[Finding]:
    flag, key = table.flags[name], key_of(name)
    if not (wanted := flag.objection(value)):
        return
    message = f"{key} is {spell(value)}, but in {table.whose} it takes {wanted}."
    # Later versions add choices; they do not change types.
    if not table.is_the_runs and not flag._replace(choices=()).objection(value):
        yield note("unverified-value", f"{message} Check that your slime has this choice.", key)
    elif flag.choices:
        (choice,) = get_close_matches(str(value), flag.choices, n=1, cutoff=0)
        yield error("bad-value", f"{message} Try {key}={spell(choice)}.", key)
    elif flag.kind == "int" and isinstance(value, float) and value.is_integer():
        yield error("bad-value", f"{message} Write {key}={int(value)}.", key)
    else:
        fix = f"Write {key}=true or {key}=false." if flag.kind == "switch" else f"Correct it, or remove it. Add ~{key}."
        yield error("bad-value", f"{message} {fix}", key)


def _ignored(run: Run, name: str, emitted: Iterable[Setting]) -> Iterator[Finding]:
    if not replacements.is_never_read(name):
        return
    key, instead = key_of(name), replacements.NEVER_READ.get(name)
    problem = f"slime {RECORDED} accepts --{name}, but never reads it."
    if not (is_recorded(run) and flags.has_own_entry_point(run)):
        yield note("unverified-key", f"{problem} Check that yours does.", key)
    elif instead is None:
        yield warning("no-effect", f"{problem} Add ~{key}.", key)
    elif "." in instead:
        yield error("ignored-key", f"{problem} {_hand_over(run, name, instead)}", key, instead)
    else:
        yield error("ignored-key", f"{problem} It reads --{instead}. {_replace(run, name, instead, emitted)}", key)
