"""Native keys against slime's recorded flags. slime drops a flag that it does not know without a word."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rlrun.backends.mapping import nested_flags, taken_native_keys
from rlrun.backends.slime import flags
from rlrun.backends.slime.dialects import RECORDED, UNVERIFIED, is_recorded
from rlrun.config.overrides import spell
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, did_you_mean, error, note, warning

TABLE = Path(__file__).with_name(f"flags-{RECORDED}.txt")

NEWER_FLAGS = {
    *("use-score-centering", "qwen-gdn-implementation", "fully-async-group-prefetch-factor", "flush-cache-interval"),
    *("rollout-data-dir", "rollout-queue-online-gc", "rollout-storage-profile", "rollout-storage-declaration"),
}
"""Seen in scripts for a newer slime, and so not misspellings."""

NEVER_READ = {"log-probs-max-tokens-per-gpu", "exit-interval", "exit-duration-in-mins"}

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

_READERS: Mapping[str, tuple[Callable[[str], object], str]] = {
    "int": (int, "an integer"),
    "float": (float, "a number"),
    "json": (json.loads, "JSON"),
    "str": (str, "text"),
}


class Flag(NamedTuple):
    kind: str | None = None
    """`switch`, `int`, `float`, `json` or `str`; None where only the name is recorded."""
    takes_list: bool = False
    choices: tuple[str, ...] = ()

    def objection(self, value: NativeValue) -> str | None:
        """What the flag takes, if that is not `value`."""
        if self.kind is None:
            return None
        if self.kind == "switch":
            return None if isinstance(value, bool) else "true or false"
        read, description = _READERS[self.kind]
        if value is True or value == []:
            return description
        words = [str(item) for item in (value if isinstance(value, list) else [value])]
        if len(words) > 1 and not self.takes_list:
            return "one value"
        if self.choices and not set(words) <= set(self.choices):
            return f"one of {', '.join(self.choices)}"
        try:
            for word in words:
                read(word)
        except ValueError:
            return description
        if len(words) > 1 and self.kind == "str" and any(word.startswith("-") for word in words):
            return "no item that starts with a dash"
        return None


@cache
def recorded_flags() -> Mapping[str, Flag]:
    def flag(kind: str = "", *choices: str) -> Flag:
        return Flag(kind.removesuffix("...") or None, kind.endswith("..."), choices)

    rows = (line.split() for line in TABLE.read_text().splitlines() if not line.startswith("#"))
    return {name: flag(*details) for name, *details in rows}


def key_of(name: str) -> str:
    return f"native.slime.{name}"


def check(run: Run) -> Iterator[Finding]:
    taken = [*taken_native_keys(run, flags.run_flags(run, Path()), flags.RIVALS), *nested_flags(run)]
    yield from taken
    refused = {finding.keys[0] for finding in taken}
    free = {name: value for name, value in run.own_native.items() if key_of(name) not in refused and value is not False}
    yield from _unknown(run, [name for name in free if name not in recorded_flags()])
    for name, value in free.items():
        yield from _bad_value(run, name, value)
        if name in NEVER_READ:
            message = f"slime accepts --{name}, but never reads it. Remove {key_of(name)}."
            yield warning("no-effect", message, key_of(name))


def _unknown(run: Run, names: list[str]) -> Iterator[Finding]:
    if is_recorded(run) and not run.backend.entrypoint:
        for name in names:
            fix = "" if name in NEWER_FLAGS else _nearest(name)
            fix = fix or f" If your slime is newer and has it, add backend.version={UNVERIFIED}."
            message = f"{key_of(name)} is not a flag of slime {RECORDED}, which would drop it in silence.{fix}"
            yield error("unknown-key", message, key_of(name))
    elif names:
        hints = "".join(_nearest(name) for name in names if name not in NEWER_FLAGS)
        message = (
            f"slime {RECORDED} does not have {', '.join(f'--{name}' for name in names)}. "
            f"Check that {run.backend.entrypoint or 'your slime'} does: an unknown flag is dropped in silence.{hints}"
        )
        yield note("unverified-key", message, *map(key_of, names))


def _nearest(name: str) -> str:
    return did_you_mean(name.replace("_", "-"), recorded_flags(), key_of(""))


def _bad_value(run: Run, name: str, value: NativeValue) -> Iterator[Finding]:
    flag = recorded_flags().get(name, Flag())
    if wanted := flag.objection(value):
        message = f"{key_of(name)} is {spell(value)}, but in slime {RECORDED} it takes {wanted}."
        # Later versions add choices; they do not change types.
        if is_recorded(run) or flag._replace(choices=()).objection(value):
            yield error("bad-value", message + did_you_mean(str(value), flag.choices), key_of(name))
        else:
            yield note("unverified-value", f"{message} Check that your slime has this choice.", key_of(name))
