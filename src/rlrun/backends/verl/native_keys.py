"""Each native key by itself: whether it is the user's to set, whether verl has it, and whether its value will do."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import ValidationError

from rlrun.backends.verl import key_table, layout, moves, native, native_values, settings
from rlrun.backends.verl.key_table import KeyTable
from rlrun.backends.verl.settings import ACTOR, REF, ROLLOUT
from rlrun.config.overrides import spell
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, count, error, note, warning
from rlrun.probe.installs import Installed

_SYNONYMS = {
    **settings.RENAMES,
    **settings.MEGATRON_RENAMES,
    **settings.FSDP_RENAMES,
    **settings.CURRENT_FSDP_RENAMES,
    **settings.LEGACY_FSDP_RENAMES,
    **dict.fromkeys([f"{ACTOR}.grad_clip", f"{ACTOR}.optim.grad_clip", f"{ACTOR}.optim.clip_grad"], "optim.grad_clip"),
    f"{ACTOR}.clip_ratio": "algorithm.clamp_eps_lower algorithm.clamp_eps_upper",
    f"{ACTOR}.clip_ratio_c": "algorithm.dual_clip",
    f"{ACTOR}.kl_loss_coef": "algorithm.kl_beta",
    f"{ACTOR}.optim.betas": "optim.adam_beta1 optim.adam_beta2",
    f"{ACTOR}.optim.lr_warmup_steps": "optim.warmup_steps",
    f"{ACTOR}.optim.total_training_steps": "run.steps",
    f"{ACTOR}.ppo_max_token_len_per_gpu": "optim.micro_batch_tokens",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": "optim.micro_batch_size",
    "trainer.max_actor_ckpt_to_keep": "run.keep_checkpoints",
    f"{ACTOR}.rollout_n": "algorithm.group_size",
    f"{ROLLOUT}.name": "rollout.engine",
    **dict.fromkeys([f"{ROLLOUT}.prompt_length", "data.max_prompt_length"], "rollout.max_prompt_tokens"),
    **dict.fromkeys([f"{ROLLOUT}.response_length", "data.max_response_length"], "rollout.max_response_tokens"),
    "trainer.nnodes": "hardware.nodes",
    "trainer.n_gpus_per_node": "hardware.gpus_per_node",
    "trainer.save_freq": "run.save_every",
    "trainer.test_freq": "run.eval_every",
    "trainer.total_epochs": "run.epochs",
    "trainer.total_training_steps": "run.steps",
    **dict.fromkeys(["data.seed", "trainer.seed"], "run.seed"),
}
"""Keys whose value means the same under these Run keys."""

_RIVALS = {
    **dict.fromkeys(
        [
            f"{ACTOR}.ppo_micro_batch_size",
            *(f"{role}.log_prob_{name}" for role in (REF, ROLLOUT) for name in ("micro_batch_size", "use_dynamic_bsz")),
        ],
        "optim.micro_batch_size",
    ),
    f"{ACTOR}.optim.lr_warmup_steps_ratio": "optim.warmup_steps",
    f"{ROLLOUT}.multi_turn.enable": "rollout.max_turns",
    f"{ROLLOUT}.val_kwargs.do_sample": "rollout.eval_temperature",
    f"{ROLLOUT}.nnodes": "rollout.separate_gpus",
    "trainer.resume_from_path": "run.init_from",
    "trainer.remove_previous_ckpt_in_save": "run.keep_checkpoints",
}
"""Keys that would undo a Run key, in the dialects and engines where it does not become them."""

_FORKS_MAY_SET = re.compile(r"^trainer\.seed$|\.(megatron|override_optimizer_config)\.")
_ENGINES = {"fsdp": "FSDP", "megatron": "Megatron"}


def check(run: Run, installed: Installed | None) -> Iterator[Finding]:
    table, owners = key_table.of(run, installed), _owners(run) if run.own_native else {}
    for name, value in run.own_native.items():
        key = native.key(name)
        if name == f"{ACTOR}.strategy" and (value == "megatron") != layout.on_megatron(run):
            engine = "megatron" if value == "megatron" else "fsdp"
            message = f"{key} is decided by backend.engine. Use {native.removal(name)} backend.engine={engine}."
            yield error("native-key-taken", message, key, "backend.engine")
        elif owner := owners.get(name):
            yield error("native-key-taken", f"{key} is decided by {owner}. {_fix(run, name, name, owners)}", key, owner)
        elif table.has(name) and (layout.is_legacy(run) or not moves.is_still_accepted(name)):
            yield from native_values.check(run, name, table.kind(name))
        elif reader := _own_reader(run, name):
            yield note("unverified-key", f"{key} is not a key that {table.title} reads, so {reader} must.", key)
        else:
            yield _moved(run, table, name, owners) or _unknown(run, table, name, owners)
    if table.is_installed and not run.backend.entrypoint:
        yield from _lacking(run, table)


def _own_reader(run: Run, name: str) -> str | None:
    """The user's code that is handed this part of the config."""
    data_set = run.own_native.get("data.custom_cls.path") if name.startswith("data.") else None
    return run.backend.entrypoint or (str(data_set) if data_set else None)


def _lacking(run: Run, table: KeyTable) -> Iterator[Finding]:
    """Hydra refuses to override a key that the config does not have."""
    declared = key_table.of(run)
    emitted = (setting for setting in settings.decided(run, Path()) if setting.value is not None)
    if names := [name for name, _, _ in emitted if declared.is_in_yaml(name) and not table.is_in_yaml(name)]:
        other = layout.CURRENT if layout.is_legacy(run) else layout.LEGACY
        message = (
            f"{table.title} lacks {count(len(names), 'key')} that rlrun sets for {declared.title}, such as {names[0]}. "
            f"Install {declared.title}, or if it is nearer to {other}, say so. Try backend.version={other}."
        )
        yield error("other-dialect", message, "backend.version")


def _owners(run: Run) -> dict[str, str]:
    synonyms = {
        name: keys.split()[0]
        for name, keys in _SYNONYMS.items()
        if not (run.backend.entrypoint and _FORKS_MAY_SET.search(name))
    }
    return synonyms | _RIVALS | {name: keys[0] for name, _, keys in settings.decided(run, Path())}


def _moved(run: Run, table: KeyTable, name: str, owners: Mapping[str, str]) -> Finding | None:
    key = native.key(name)
    if layout.is_legacy(run):
        new = next((old for old in moves.older_names(name) if table.has(old)), None)
    else:
        new = moves.newer_name(name)
    if new is None:
        return None
    if new == moves.REMOVED or not table.has(new):
        message = f"{key} is gone from {table.title}, which has nothing in its place. Use {native.removal(name)}."
        return error("moved-key", message, key)
    fix = _fix(run, name, new, owners)
    if table.has(name):
        return error("ignored-key", f"{table.title} accepts {key}, but reads only {new}. {fix}", key)
    return error("moved-key", f"In {table.title}, {key} is {new}. {fix}", key)


def _unknown(run: Run, table: KeyTable, name: str, owners: Mapping[str, str]) -> Finding:
    key, fate = native.key(name), "refuse" if table.refuses(name) else "ignore"
    doctor = "" if table.is_installed else " `rlrun doctor` reads the keys of a fork or a newer version."
    problem = f"{key} is not a key of {table.title}, which would {fate} it.{doctor}"
    fix = f"Use {native.removal(name)}."
    other = next(engine for engine in _ENGINES if engine != run.training_engine)
    if table.is_section(name):
        problem = f"{key} is a whole section of verl's config, which takes no single value."
    elif not layout.is_legacy(run) and name in key_table.shipped(layout.CURRENT, other).kinds:
        problem = f"{key} is a key of the {_ENGINES[other]} engine, so {_ENGINES[run.training_engine]} would {fate} it."
        fix = f"Use {native.removal(name)}, or backend.engine={other}."
    elif nearest := _nearest(run, name, table):
        problem = (
            f"{key} is not a key of {table.title}. Did you mean {native.key(nearest)}? verl would {fate} it.{doctor}"
        )
        fix = _fix(run, name, nearest, owners)
    # A checkout's code may look up a key that its config does not list.
    may_be_read = run.backend.checkout and not table.refuses(name)
    return (
        warning("unknown-key", f"{problem} {fix}", key)
        if may_be_read
        else error("unknown-key", f"{problem} {fix}", key)
    )


def _nearest(run: Run, name: str, table: KeyTable) -> str | None:
    """A long section that two keys share does not make them alike, so the last parts must be near too."""
    leaf = name.rpartition(".")[2]
    read = [known for known in table.names if layout.is_legacy(run) or not moves.is_still_accepted(known)]
    leaves = difflib.get_close_matches(leaf, {known.rpartition(".")[2] for known in read}, n=3, cutoff=0.75)
    candidates = [known for known in read if known.rpartition(".")[2] in leaves]
    return next(iter(difflib.get_close_matches(name, candidates, n=1, cutoff=0.4)), None)


def _fix(run: Run, given: str, meant: str, owners: Mapping[str, str]) -> str:
    """Takes the key that was given away, and passes its value to the key that was meant, or to that one's Run key."""
    value, removal = run.own_native[given], native.removal(given)
    if meant not in owners:
        return f"Use {removal} {native.setting(meant, value)}."
    if meant == "trainer.val_only" and value is True:
        return f"Use {removal} run.steps=0."
    keys = _SYNONYMS.get(meant, "").split()
    values = value if isinstance(value, list) and len(value) == len(keys) else [value] * len(keys)
    if keys and all(_takes(run, key, item) for key, item in zip(keys, values, strict=True)):
        overrides = (f"{key}={spell(item)}" for key, item in zip(keys, values, strict=True))
        return f"Use {removal} {shlex.join(overrides)}."
    return f"Set only {owners[meant]}. Use {removal}."


def _takes(run: Run, key: str, value: NativeValue) -> bool:
    section, _, field = key.rpartition(".")
    try:
        type(run.value(section)).model_validate({**dict(run.value(section)), field: value})
    except ValidationError:
        return False
    return True
