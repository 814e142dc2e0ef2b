"""A native key's value. verl's dataclasses check no types, and most names are looked up only when first used."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from rlrun.backends.fixes import assignment, meant
from rlrun.backends.verl import layout, native
from rlrun.backends.verl.settings import ACTOR, REF, ROLLOUT
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, error

_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "bool": ("true or false", (bool,)),
    "int": ("a whole number", (int,)),
    "float": ("a number", (int, float)),
    "str": ("text", (str, list)),  # Several that are declared as text also take a list of it.
    "list": ("a list", (list,)),
    "dict": ("keys below it", ()),
}
_COUNTS = re.compile(
    r"(?<!dataloader_)num_workers$|_parallel_size$|\.(num_data_storage_units|max_num_seqs|max_num_batched_tokens"
    r"|max_model_len|val_batch_size|gen_batch_size|log_prob_max_token_len_per_gpu|num_cpus)$"
)
_TAKES_ANY_TYPE = re.compile(r"^trainer\.logger$|_name$|_dtype$|nsight_options")
_LOGGER = "trainer.logger"
_LEGACY_LOGGERS = ("console", "wandb", "mlflow", "swanlab", "vemlp_wandb", "tensorboard", "clearml", "tracking")
_FLOATS = ("fp32", "float32", "bf16", "bfloat16", "32")
_LEGACY_CHOICES = {_LOGGER: _LEGACY_LOGGERS, f"{ACTOR}.strategy": ("fsdp", "fsdp2")}
_CHOICES = {
    # verl/utils/tracking.py, Tracking.supported_backend.
    _LOGGER: (*_LEGACY_LOGGERS, "file", "trackio", "rl_insight"),
    # verl/workers/config, each dataclass's __post_init__.
    **{f"{role}.strategy": ("fsdp", "fsdp2", "fsdp_turbo", "megatron") for role in (ACTOR, REF)},
    **{f"{role}.megatron.dtype": ("bfloat16", "float16") for role in (ACTOR, REF)},
    **{f"{role}.megatron.router_replay.mode": ("disabled", "R2", "R3") for role in (ACTOR, REF)},
    **{f"{ACTOR}.optim.{name}_dtype": _FLOATS for name in ("main_grads", "exp_avg", "exp_avg_sq")},
    f"{ROLLOUT}.mode": ("async",),
    f"{ROLLOUT}.pipeline_model_parallel_size": ("1",),
    f"{ROLLOUT}.moe_tensor_parallel_size": ("1",),
    f"{ACTOR}.checkpoint.save_contents": ("model", "optimizer", "extra", "hf_model"),
    f"{ACTOR}.checkpoint.load_contents": ("model", "optimizer", "extra", "hf_model"),
}
_REGISTERED = {
    # verl/experimental, the @register of each. The user's own code may add to these.
    "reward.reward_manager.name": ("naive", "dapo", "gdpo", "remote"),
    f"{ROLLOUT}.agent.default_agent_loop": ("single_turn_agent", "tool_agent"),
}
_TORCH_OPTIMIZERS = ("AdamW", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")
"""Those that take the `eps` which rlrun passes: verl/workers/config/optimizer.py, build_optimizer."""
_OWN_CODE = ("loop_config_path", "external_lib", "reward_manager.source", "manager_class")


def check(run: Run, name: str, kind: str) -> Iterator[Finding]:
    value, key = run.native_args[name], native.key(name)
    if isinstance(value, str) and re.search(r"\$\{|<site\.", value):
        return  # It stands for another value.
    is_count = bool(_COUNTS.search(name))
    wanted, types = _TYPES.get("int" if is_count else kind, ("", (type(value),)))
    if type(value) not in types and not _TAKES_ANY_TYPE.search(name) and not (kind == "bool" and value in (0, 1)):
        fix = assignment(key, meant(value, lambda guess: type(guess) in types and not (is_count and guess == 0)))
        yield error("bad-value", f"{key} is {format_value(value)}, but takes {wanted}. Use {fix}.", key)
    elif is_count and not native.count(run, name):
        yield error(
            "bad-value", f"{key} is {format_value(value)}, but must be 1 or more. Use {native.removal(name)}.", key
        )
    elif (path := native.files(run).get(key)) and not os.path.isabs(path) and not run.backend.checkout:
        message = f"{key} is {path}, but verl starts in the run's folder."
        yield error("bad-value", f"{message} Use {native.setting(name, os.path.abspath(path))}.", key)
    elif choices := _choices(run).get(name):
        yield from _among(name, value, choices)


def _choices(run: Run) -> dict[str, tuple[str, ...]]:
    if run.backend.entrypoint:
        return {}
    if layout.is_legacy(run):
        return _LEGACY_CHOICES
    has_own_code = (
        run.backend.checkout
        or "VERL_USE_EXTERNAL_MODULES" in run.variables
        or any(name.endswith(_OWN_CODE) for name in run.native_args)
    )
    is_torchs = run.native_args.get(f"{ACTOR}.optim.optimizer_impl", "torch.optim") == "torch.optim"
    optimizers = {f"{ACTOR}.optim.optimizer": _TORCH_OPTIMIZERS} if is_torchs and not layout.on_megatron(run) else {}
    return _CHOICES | optimizers | ({} if has_own_code else _REGISTERED)


def _items(value: NativeValue) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value])]


def _among(name: str, value: NativeValue, choices: tuple[str, ...]) -> Iterator[Finding]:
    if wrong := [item for item in _items(value) if item not in choices]:
        found = meant(value, lambda guess: type(guess) is type(value) and set(_items(guess)) <= set(choices), choices)
        fix = assignment(native.key(name), found)
        message = (
            f"{native.key(name)} cannot be {format_value(wrong[0])}; here verl takes {', '.join(choices)}. Use {fix}."
        )
        yield error("bad-value", message, native.key(name))
