"""Algorithms that native keys decide: `algorithm.baseline=native` and `algorithm.policy_loss=native`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from rlrun.backends.native.table import KeyTable
from rlrun.backends.native.version import NativeKeys
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, error


def deciding_keys(native: NativeKeys, key: str, names: Sequence[str]) -> dict[str, NativeValue]:
    """Return those of a Run key's native keys that are given, if the run hands it to them."""
    if native.run.value(key) != "native":
        return {}
    own = map(native.version.key_name, names)
    return {name: native.run.native_args[name] for name in own if name in native.run.native_args}


def check_native_algorithm(
    native: NativeKeys, table: KeyTable, algorithm_keys: Mapping[str, Sequence[str]], title: str
) -> Iterator[Finding]:
    """Refuse `native` where no key of this framework says what it is, as after a move from another."""
    run = native.run
    for key, names in algorithm_keys.items():
        given, chief = deciding_keys(native, key, names), native.version.key_name(names[0])
        if run.value(key) != "native" or chief in given or (given and not table.has(chief)):
            continue
        typed, others = native.key(names[0]), sorted(run.native.keys() - {run.backend.name})
        if others:
            message = f"{key}=native stands for keys of {' or '.join(others)}, so the run cannot move to {title}."
            otherwise = f"name an algorithm of {title} in {typed}"
            yield error("not-portable", message, key, fix=[f"backend={others[0]}"], otherwise=otherwise)
        else:
            yield error("missing-value", f"{key}=native needs the algorithm's name. Add {typed}=NAME.", key, typed)
