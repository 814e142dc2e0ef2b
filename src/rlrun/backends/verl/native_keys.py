"""Each native key by itself: whether it is the user's to set, whether verl has it, and whether its value will do."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from rlrun.backends.owners import Owners
from rlrun.backends.verl import key_table, layout, moves, native, native_values, settings
from rlrun.backends.verl.key_table import KeyTable
from rlrun.backends.verl.settings import ACTOR, REF, ROLLOUT
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, note, warning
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
    table, owners = key_table.of(run, installed), _owners(run)
    for name, value in run.native_args.items():
        key = native.key(name)
        if name == f"{ACTOR}.strategy" and (value == "megatron") != layout.on_megatron(run):
            engine = "megatron" if value == "megatron" else "fsdp"
            message = f"{key} is decided by backend.engine. Use {native.removal(name)} backend.engine={engine}."
            yield error("native-key-taken", message, key, "backend.engine")
        elif name == "trainer.val_only" and value is True:
            message = f"{key} is decided by run.steps. Use {native.removal(name)} run.steps=0."
            yield error("native-key-taken", message, key, "run.steps")
        elif taken := owners.taken(name):
            yield taken
        elif table.has(name) and (layout.is_legacy(run) or not moves.is_still_accepted(name)):
            yield from native_values.check(run, name, table.kind(name))
        elif reader := _own_reader(run, name):
            yield note("unverified-key", f"{key} is not a key that {table.title} reads, so {reader} must.", key)
        else:
            yield _moved(run, table, name, owners) or _unknown(run, table, name, owners)
    if table.is_installed and not run.backend.entrypoint:
        declared, other = key_table.of(run), layout.CURRENT if layout.is_legacy(run) else layout.LEGACY
        # Hydra refuses to override a key that the config does not have.
        yield from owners.lacking(
            table.title, declared.title, lambda name: declared.is_in_yaml(name) and not table.is_in_yaml(name), other
        )


def _own_reader(run: Run, name: str) -> str | None:
    """The user's code that is handed this part of the config."""
    data_set = run.native_args.get("data.custom_cls.path") if name.startswith("data.") else None
    return run.backend.entrypoint or (str(data_set) if data_set else None)


def _owners(run: Run) -> Owners:
    rivals = {
        name: keys.split()[0]
        for name, keys in _SYNONYMS.items()
        if not (run.backend.entrypoint and _FORKS_MAY_SET.search(name))
    }
    return Owners(run, lambda run: settings.decided(run, Path()), rivals | _RIVALS, _SYNONYMS)


def _moved(run: Run, table: KeyTable, name: str, owners: Owners) -> Finding | None:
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
    fix = owners.instead(name, new)
    if table.has(name):
        return error("ignored-key", f"{table.title} accepts {key}, but reads only {new}. {fix}", key)
    return error("moved-key", f"In {table.title}, {key} is {new}. {fix}", key)


def _unknown(run: Run, table: KeyTable, name: str, owners: Owners) -> Finding:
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
        fix = owners.instead(name, nearest)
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
