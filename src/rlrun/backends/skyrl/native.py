"""Each native key on its own: whether SkyRL has it, reads it, and takes its value."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from rlrun.backends.fixes import removal
from rlrun.backends.owners import Owners
from rlrun.backends.skyrl import settings, values
from rlrun.backends.skyrl.conditions import NATIVE, override
from rlrun.backends.skyrl.dialects import CURRENT, ENGINE, LEGACY, dialect_of
from rlrun.backends.skyrl.key_table import KeyTable, table_for
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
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


def check(run: Run, table: KeyTable) -> Iterator[Finding]:
    owners, dialect = Owners(run, lambda run: settings.decided(run, Path()), settings.RIVALS), dialect_of(run)
    for name, value in run.native_args.items():
        key = table.find(name)
        if taken := owners.taken(name):
            yield taken
        elif key is None or (not dialect.is_legacy and _ROPE.fullmatch(name) and name not in table.keys):
            yield _unknown(owners, table, name)
        elif wanted := values.objection(name, key, value, dialect):
            fix = override(name, values.nearest(name, key, value, dialect))
            yield error(
                "bad-value", f"{NATIVE}{name} is {format_value(value)}, but takes {wanted}. Use {fix}.", NATIVE + name
            )
        elif value != key.default and not run.backend.entrypoint:
            yield from _ignored(owners, table, name)
    if table.is_installed and not run.backend.entrypoint:
        packaged = table_for(dialect.version)
        title = table.title.replace("Your", "your")
        yield from owners.lacking(
            title, packaged.title, lambda name: bool(packaged.find(name)) and not table.find(name)
        )


def _unknown(owners: Owners, table: KeyTable, name: str) -> Finding:
    run, key, lack = owners.run, NATIVE + name, f"{table.title} has no key {name}"
    moved, is_legacy = _moved_to(run, table, name), dialect_of(run).is_legacy
    near = difflib.get_close_matches(name, [known for known in table.keys if known[-1] != "*"], n=1, cutoff=0.7)
    meant = moved or next(iter(near), None)
    hint = f" Did you mean {NATIVE}{meant}?" if meant else ""
    if run.backend.entrypoint:
        return note("unverified-key", f"{lack}, so your own code must declare it.{hint}", key)
    if run.backend.checkout and not table.is_installed:
        message = f"{lack}, so your checkout must declare it.{hint} `rlrun doctor` reads its keys."
        return warning("unknown-key", f"{message} {_instead(owners, table, name, meant)}", key)
    if moved:
        return error("moved-key", f"{lack}: there it is {moved}. {_instead(owners, table, name, moved)}", key)
    if not is_legacy and _ROPE.fullmatch(name):
        message = (
            f"{lack}: it takes rope_parameters, the same under {ENGINE}.engine_init_kwargs.hf_overrides and "
            f"under trainer.policy.model_config_kwargs. Use {removal(key)}, and set those."
        )
        return error("moved-key", message, key)
    if not is_legacy and _GONE.fullmatch(name):
        return error("moved-key", f"{lack}: its engines are always asynchronous servers. Use {removal(key)}.", key)
    if is_legacy and table_for(CURRENT.version).find(name):
        message = f"{lack}; it came later. Use {removal(key)}, or backend.version={CURRENT.version}."
        return error("unknown-key", message, key)
    doctor = "" if table.is_installed else " `rlrun doctor` reads the keys of a fork or a newer version."
    return error(
        "unknown-key", f"{lack}.{hint} It would refuse it.{doctor} {_instead(owners, table, name, meant)}", key
    )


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


def _instead(owners: Owners, table: KeyTable, name: str, other: str | None) -> str:
    """The sentence that moves a value to another key, if that key can have it."""
    run, key = owners.run, table.find(other) if other else None
    can_move = (
        other and key and (owners.of(other) or not values.objection(other, key, run.native_args[name], dialect_of(run)))
    )
    return owners.instead(name, other if can_move else None)


def _ignored(owners: Owners, table: KeyTable, name: str) -> Iterator[Finding]:
    """Keys that SkyRL parses and never reads."""
    key, dialect = NATIVE + name, dialect_of(owners.run)
    if sampling := _SAMPLING.fullmatch(name):
        section, additional, option = sampling.groups()
        if option == "repetition_penalty" and not (additional or dialect.is_legacy):
            fix = _instead(owners, table, name, f"{section}.additional_kwargs.{option}")
            yield error("ignored-key", f"SkyRL never hands {name} to vLLM. {fix}", key)
        elif option in _FIXED_FOR_VLLM or (additional and option in _SET_FOR_VLLM):
            fix = _instead(owners, table, name, f"{section}.{option}" if additional else None)
            yield error("ignored-key", f"SkyRL sets vLLM's {option} itself, and ignores {name}. {fix}", key)
    elif name == dialect.name_of(f"{ENGINE}.enable_chunked_prefill"):
        fix = _instead(owners, table, name, name.replace(".enable", ".engine_init_kwargs.enable"))
        yield warning("ignored-key", f"SkyRL never hands {name} to vLLM. {fix}", key)
    elif name == f"{ENGINE}.vllm_v1_disable_multiproc":
        yield warning("ignored-key", f"SkyRL never reads {name}. Use {removal(key)}.", key)
    elif name == "trainer.fully_async.enabled":
        message = (
            f"SkyRL's main_base stays synchronous under {name}=true. Use {removal(key)}, or backend.entrypoint=MODULE "
            "with one that builds FullyAsyncRayPPOTrainer."
        )
        yield error("ignored-key", message, key)
