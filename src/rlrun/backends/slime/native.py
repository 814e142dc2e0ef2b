"""Native keys against slime's flags. slime drops a flag that it does not know without a word."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from rlrun.backends.base import Facts
from rlrun.backends.fixes import removal
from rlrun.backends.flag_checks import Table, check_value, dashed, out_of_place
from rlrun.backends.flag_table import Flag, read_table
from rlrun.backends.owners import Owners
from rlrun.backends.slime import flags, replacements
from rlrun.backends.slime.dialects import RECORDED, UNVERIFIED, is_recorded
from rlrun.config.schema import Run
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
    synonyms = flags.PLAIN_RENAMES | replacements.SYNONYMS
    owners = Owners(run, lambda run: flags.run_flags(run, Path()), flags.RIVALS, synonyms)
    is_slimes_own = flags.has_own_entry_point(run)
    if facts.installed:
        table = _installed_table(facts.installed)
        # A fork's entry point may declare the flag, but one that does not drops it in silence.
        for finding in owners.lacking(table.title, f"slime {RECORDED}", lambda name: name not in table.flags):
            yield finding if is_slimes_own else replace(finding, level="note")
    unverified = []
    for name, value in run.native_args.items():
        if refusal := out_of_place(owners, name):
            yield refusal
        elif name in table.flags:
            yield from check_value(table, key_of(name), table.flags[name], value)
            yield from _ignored(owners, name) if value is not False else ()
        elif table.is_the_runs and is_slimes_own:
            yield _unknown(owners, table, name, is_installed=bool(facts.installed))
        else:
            unverified.append(name)
    if unverified:
        yield _unverified(run, unverified, table)


def _unknown(owners: Owners, table: Table, name: str, *, is_installed: bool) -> Finding:
    key = key_of(name)
    problem, outcome = f"{key} is not a flag of {table.title}.", "slime would drop it in silence."
    if (new := replacements.MOVED.get(dashed(name))) and new in table.flags:
        return error("moved-key", f"{problem} It is now --{new}. {outcome} {owners.instead(name, new)}", key)
    if owner := replacements.LOOK_ALIKES.get(dashed(name)):
        return error("unknown-key", f"{problem} {outcome} {owners.hand_over(name, owner, dashed(name))}", key, owner)
    if not is_installed:
        outcome += " `rlrun doctor` reads the flags of a fork or a newer slime."
    if nearest := _nearest(name, table):
        problem += f" Did you mean {key_of(nearest)}?"
    may_be_newer = not (nearest or is_installed)
    fix = f"Add backend.version={UNVERIFIED} or {removal(key)}." if may_be_newer else owners.instead(name, nearest)
    return error("unknown-key", f"{problem} {outcome} {fix}", key)


def _unverified(run: Run, names: list[str], table: Table) -> Finding:
    hints = "".join(f" Did you mean {key_of(near)}?" for name in names if (near := _nearest(name, table)))
    advice = "" if table.is_the_runs else " `rlrun doctor` reads your slime's flags."
    message = (
        f"There is no {', '.join(f'--{name}' for name in names)} in {table.title}. Check that "
        f"{run.backend.entrypoint or 'yours'} has each: an unknown flag is dropped in silence.{advice}{hints}"
    )
    return note("unverified-key", message, *map(key_of, names))


def _nearest(name: str, table: Table) -> str | None:
    spelt = dashed(name)
    # SGLang's flags are easily copied from its own manual, without slime's prefix.
    exact = [one for one in (spelt, f"sglang-{spelt}", replacements.MOVED.get(spelt)) if one in table.flags]
    if exact or name in NEWER_FLAGS:
        return exact[0] if exact else None
    return table.nearest(name)


def _ignored(owners: Owners, name: str) -> Iterator[Finding]:
    run, key, instead = owners.run, key_of(name), replacements.NEVER_READ.get(name)
    if owner := replacements.RETIRED.get(name):
        message = f"Megatron has retired --{name}, and refuses it. {owners.hand_over(name, owner)}"
        yield error("moved-key", message, key, owner)
    if not replacements.is_never_read(name):
        return
    problem = f"slime {RECORDED} accepts --{name}, but never reads it."
    if not (is_recorded(run) and flags.has_own_entry_point(run)):
        yield note("unverified-key", f"{problem} Check that yours does.", key)
    elif instead is None:
        yield warning("ignored-key", f"{problem} Use {removal(key)}.", key)
    elif "." in instead:
        yield error("ignored-key", f"{problem} {owners.hand_over(name, instead)}", key, instead)
    else:
        yield error("ignored-key", f"{problem} It reads --{instead}. {owners.instead(name, instead)}", key)
