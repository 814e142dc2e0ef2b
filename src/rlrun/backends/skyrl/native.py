"""Each native key on its own: whether SkyRL has it, reads it, and takes its value."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from rlrun.backends.mapping import taken_native_keys
from rlrun.backends.skyrl import settings, values
from rlrun.backends.skyrl.conditions import NATIVE, override
from rlrun.backends.skyrl.dialects import CURRENT, ENGINE, LEGACY, dialect_of
from rlrun.backends.skyrl.key_table import KeyTable, table_for
from rlrun.config.overrides import spell
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, error, note, warning

_ROPE = re.compile(
    rf"(trainer|generator|{ENGINE}(\.engine_init_kwargs)?)\.rope_(scaling|theta|parameters)(\..+)?"
    rf"|{ENGINE}\.engine_init_kwargs\.hf_overrides\.rope_(scaling|theta)(\..+)?"
)
_RENAMED = {
    **{old: new for new, old in LEGACY.names.items()},
    "generator.remote_inference_engine_urls": f"{ENGINE}.external_server_urls",
    f"{ENGINE}.remote_urls": f"{ENGINE}.external_server_urls",
    "generator.model_name": f"{ENGINE}.served_model_name",
}
_GONE = re.compile(
    r"generator\.(inference_engine\.)?"
    r"(async_engine|enable_http_endpoint|http_endpoint_(host|port)|override_existing_update_group)"
)
_SAMPLING = re.compile(r"(generator\.(?:eval_)?sampling_params)\.(additional_kwargs\.)?(\w+)")
# engine_utils.py, get_vllm_sampling_params, sets these and lets no additional key replace them.
_SET_FOR_VLLM = {"temperature", "top_p", "top_k", "min_p", "logprobs", "stop"}
_FIXED_FOR_VLLM = {"min_tokens", "max_tokens", "skip_special_tokens", "include_stop_str_in_output"}


def has_own_code(run: Run) -> bool:
    return bool(run.backend.entrypoint or run.backend.checkout)


def check(run: Run, table: KeyTable) -> Iterator[Finding]:
    taken = list(taken_native_keys(run, settings.decided(run, Path()), settings.RIVALS))
    yield from taken
    for name, value in run.own_native.items():
        if not any(NATIVE + name in finding.keys for finding in taken):
            yield from _check_key(run, table, name, value)
    if table.is_installed and not run.backend.entrypoint:
        yield from _own_keys(run, table)


def _check_key(run: Run, table: KeyTable, name: str, value: NativeValue) -> Iterator[Finding]:
    dialect, key = dialect_of(run), table.find(name)
    if key is None or (not dialect.is_legacy and _ROPE.fullmatch(name) and name not in table.keys):
        yield _unknown(run, table, name, value)
    elif wanted := values.objection(name, key, value, dialect):
        fix = override(name, values.nearest(name, key, value, dialect))
        yield error("bad-value", f"{NATIVE}{name} is {spell(value)}, but takes {wanted}. Use {fix}.", NATIVE + name)
    else:
        yield from _ignored(run, table, name, value)


def _unknown(run: Run, table: KeyTable, name: str, value: NativeValue) -> Finding:
    key, lack = NATIVE + name, f"{table.title} has no key {name}"
    moved = _moved_to(run, table, name)
    near = difflib.get_close_matches(name, [known for known in table.keys if known[-1] != "*"], n=1, cutoff=0.7)
    meant = moved or next(iter(near), None)
    hint = f" Did you mean {NATIVE}{meant}?" if meant else ""
    # A checkout's own table says what that checkout has. An entry point can always declare more.
    if run.backend.entrypoint or (run.backend.checkout and not table.is_installed):
        return note("unverified-key", f"{lack}, so your own code must declare it.{hint}", key)
    if moved:
        return error("moved-key", f"{lack}: there it is {moved}. {_replace(run, table, name, moved, value)}", key)
    if not dialect_of(run).is_legacy and _ROPE.fullmatch(name):
        message = (
            f"{lack}: it takes rope_parameters, the same under {ENGINE}.engine_init_kwargs.hf_overrides and "
            f"under trainer.policy.model_config_kwargs. Use ~{key}, and set those."
        )
        return error("moved-key", message, key)
    if _GONE.fullmatch(name) and not dialect_of(run).is_legacy:
        return error("unknown-key", f"{lack}: its engines are always asynchronous servers. Use ~{key}.", key)
    if not dialect_of(run).is_legacy or not table_for(CURRENT.version).find(name):
        reads = "has read its keys" if table.is_installed else "reads the keys of a fork or a newer version"
        return error(
            "unknown-key", f"{lack}.{hint} `rlrun doctor` {reads}. {_replace(run, table, name, meant, value)}", key
        )
    return error("unknown-key", f"{lack}; it came later. Use ~{key}, or backend.version={CURRENT.version}.", key)


def _moved_to(run: Run, table: KeyTable, name: str) -> str | None:
    """Its name in this version, if it is the other version's."""
    if dialect_of(run).is_legacy:
        names = [LEGACY.name_of(name), name.replace(".additional_kwargs.", ".")]
    else:
        names = [
            _RENAMED.get(name, name),
            name.replace("generator.", f"{ENGINE}.", 1),
            re.sub(r"^trainer\.(?=(target|exclude)_modules$)", "trainer.policy.model.lora.", name),
            name.replace(".megatron_config.torch_profiler_config.", ".torch_profiler_config."),
        ]
    return next((other for other in names if other != name and table.find(other)), None)


def _replace(run: Run, table: KeyTable, name: str, other: str | None, value: NativeValue) -> str:
    """The sentence that moves a value to another key, if that key can have it."""
    removal = f"Use ~{NATIVE}{name}"
    if other is None or (key := table.find(other)) is None:
        return f"{removal}."
    if owner := settings.owners(run).get(other):
        return f"{removal}, and set {owner}, which decides that key."
    return (
        f"{removal}."
        if values.objection(other, key, value, dialect_of(run))
        else f"{removal} {override(other, value)}."
    )


def _ignored(run: Run, table: KeyTable, name: str, value: NativeValue) -> Iterator[Finding]:
    """Keys that SkyRL parses and never reads."""
    key, is_legacy, found = NATIVE + name, dialect_of(run).is_legacy, table.find(name)
    if found and value == found.default:
        return
    level = warning if has_own_code(run) else error
    if sampling := _SAMPLING.fullmatch(name):
        section, additional, option = sampling.groups()
        if option == "repetition_penalty" and not (additional or is_legacy):
            fix = _replace(run, table, name, f"{section}.additional_kwargs.{option}", value)
            yield level("ignored-key", f"SkyRL never hands {name} to vLLM. {fix}", key)
        elif option in _FIXED_FOR_VLLM or (additional and option in _SET_FOR_VLLM):
            fix = _replace(run, table, name, f"{section}.{option}" if additional else None, value)
            yield level("ignored-key", f"SkyRL sets vLLM's {option} itself, and ignores {name}. {fix}", key)
    elif name == dialect_of(run).name_of(f"{ENGINE}.enable_chunked_prefill"):
        fix = _replace(run, table, name, name.replace(".enable", ".engine_init_kwargs.enable"), value)
        yield warning("ignored-key", f"SkyRL never hands {name} to vLLM. {fix}", key)
    elif name == f"{ENGINE}.vllm_v1_disable_multiproc":
        yield warning("ignored-key", f"SkyRL never reads {name}. Use ~{key}.", key)
    elif name == "trainer.fully_async.enabled" and not run.backend.entrypoint:
        message = (
            f"SkyRL's main_base stays synchronous under {name}=true. Use ~{key}, or backend.entrypoint=MODULE with "
            "one that builds FullyAsyncRayPPOTrainer."
        )
        yield error("ignored-key", message, key)


def _own_keys(run: Run, table: KeyTable) -> Iterator[Finding]:
    """A fork or a newer version may have dropped a key that rlrun writes."""
    packaged = table_for(dialect_of(run).version)
    written = [setting for setting in settings.decided(run, Path()) if setting.value is not None]
    if lost := [setting for setting in written if packaged.find(setting.name) and not table.find(setting.name)]:
        message = (
            f"{table.title} has no {' or '.join(setting.name for setting in lost)}, which rlrun writes for "
            f"{packaged.title}. Set backends.skyrl.python in the site file to an interpreter that has that version."
        )
        yield error("unknown-key", message, "backend.version", *dict.fromkeys(setting.keys[0] for setting in lost))
