"""Reads the installed verl's config: which keys it has, and whether it takes a list of overrides."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_ENTRYPOINT = "verl.trainer.main_ppo"
_BUILT = re.compile(r"actor_rollout_ref\.(actor|ref|rollout|model)\b")
"""The sections that verl turns into dataclasses, which refuse any other key."""
_HYDRAS_OWN: dict[str, list[Any]] = {"hydra.run.dir": ["str"], "model_engine": ["str"]}
_PLAIN_TYPES = ("bool", "int", "float", "str", "list", "dict")


def describe(install: dict[str, Any]) -> dict[str, Any]:
    package = _package()
    tables = {"fsdp": _table([])}
    if "actor_rollout_ref.actor" in tables["fsdp"] and (package / "trainer/config/model_engine").is_dir():
        tables["megatron"] = _table(["model_engine=megatron"])
    version = package / "version" / "version"
    sources = [version, *package.glob("trainer/config/**/*.yaml"), *package.glob("workers/config/*.py")]
    return {"version": version.read_text().strip(), "tables": tables, "sources": [str(file) for file in sources]}


def parse(case: dict[str, Any]) -> None:
    args = case["args"]
    if case["entrypoint"] != _ENTRYPOINT:  # A fork may take its own keys out before verl's code sees them.
        known = _table([arg for arg in args if arg.startswith("model_engine=")])
        args = [arg for arg in args if arg.lstrip("+").partition("=")[0] in known]
    validate(_composed(args))


def validate(config: Any) -> None:
    """Run the checks of `main_ppo`, and then build what its workers build once they are up."""
    if "_target_" not in config.actor_rollout_ref.actor:
        from verl.trainer.ppo.ray_trainer import RayPPOTrainer

        uses_reference = config.algorithm.use_kl_in_reward or config.actor_rollout_ref.actor.use_kl_loss
        trainer = SimpleNamespace(config=config, use_reference_policy=uses_reference, use_critic=False)
        RayPPOTrainer._validate_config(trainer)
        return
    from verl.trainer.ppo import core_algos
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    roles, uses_reference = config.actor_rollout_ref, need_reference_policy(config)
    validate_config(config, uses_reference, need_critic(config))
    omega_conf_to_dataclass(roles.rollout)
    if uses_reference:
        omega_conf_to_dataclass(_as_an_actor(roles.ref))
    # Building this one would load a tokenizer.
    if (fields := _fields(roles.model, "actor_rollout_ref.model.")) and (unknown := set(roles.model) - set(fields)):
        raise TypeError(f"actor_rollout_ref.model has no {', '.join(sorted(unknown))}")
    core_algos.get_adv_estimator_fn(config.algorithm.adv_estimator)
    core_algos.get_policy_loss_fn(roles.actor.policy_loss.loss_mode)
    with contextlib.suppress(ImportError):  # Only newer releases have these, and an optimiser may need CUDA.
        _build_what_is_named(config)


def _as_an_actor(reference: Any) -> Any:
    """Rename the reference model's keys, as the worker does before it builds that."""
    from omegaconf import open_dict

    reference = copy.deepcopy(reference)
    with open_dict(reference):
        reference.use_dynamic_bsz = reference.pop("log_prob_use_dynamic_bsz")
        for name in ("micro_batch_size", "micro_batch_size_per_gpu", "max_token_len_per_gpu"):
            reference[f"ppo_{name}"] = reference.pop(f"log_prob_{name}")
    return reference


def _build_what_is_named(config: Any) -> None:
    import torch
    from verl.experimental.reward_loop.reward_manager import get_reward_manager_cls
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.config.optimizer import build_optimizer

    actor = config.actor_rollout_ref.actor
    if "reward" in config and config.reward.reward_manager.source == "register":
        get_reward_manager_cls(config.reward.reward_manager.name)
    if actor.strategy != "megatron" and actor.optim.optimizer_impl == "torch.optim":
        build_optimizer([torch.zeros(2, 2, requires_grad=True)], omega_conf_to_dataclass(actor.optim))


def _package() -> Path:
    spec = importlib.util.find_spec("verl")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'verl'")
    return Path(spec.origin).absolute().parent


def _composed(args: list[str]) -> Any:
    from hydra import compose, initialize_config_dir

    with initialize_config_dir(str(_package() / "trainer" / "config"), version_base=None):
        return compose("ppo_trainer", overrides=args)


def _table(args: list[str]) -> dict[str, list[Any]]:
    from omegaconf import OmegaConf

    config = _composed(args)
    tree: Any = OmegaConf.to_container(config, resolve=True)
    table = _HYDRAS_OWN | dict(_entries(tree, OmegaConf.to_container(config)))
    takes_any_name = (name for name, (kind, *_) in table.items() if kind.removeprefix("+") in ("dict", "any"))
    return table | {f"{name}.*": ["any"] for name in takes_any_name}


def _entries(tree: dict[str, Any], written: Any, section: str = "") -> Iterator[tuple[str, list[Any]]]:
    """List each key of a resolved config with its type and default, as rlrun's key tables have them."""
    fields = _fields(tree, section)
    if fields:
        yield section.rstrip("."), ["closed"]
    for name, value in tree.items():
        if isinstance(value, dict) and isinstance(written[name], str):
            yield section + name, ["str"]  # It refers to another section, and Hydra sets nothing through it.
        elif value and isinstance(value, dict):
            yield from _entries(value, written[name], f"{section}{name}.")
        elif name != "_target_":
            # A reference follows another key, so it is no default.
            default = None if isinstance(value, dict) or "${" in str(written[name]) or value == "???" else value
            yield section + name, [_kind(fields.get(name), value), default]
    for name, annotation in fields.items():
        if name not in tree and not name.startswith("_"):
            yield section + name, [f"+{_kind(annotation, None)}"]


def _fields(tree: dict[str, Any], section: str) -> dict[str, Any]:
    from hydra.utils import get_class

    if "_target_" not in tree or not _BUILT.match(section):
        return {}
    return {field.name: field.type for field in dataclasses.fields(get_class(tree["_target_"]))}


def _kind(annotation: Any, default: Any) -> str:
    actual = type(default).__name__ if type(default).__name__ in _PLAIN_TYPES else "any"
    if annotation is None:
        return "float" if actual == "int" and default in (0, 1) else actual  # As in `temperature: 0`.
    declared = re.sub(r"<class '|'>|(typing\.)?Optional\[| \| None", "", str(annotation))
    plain = re.fullmatch(r"(\w+)(\[.*)?\]?", declared)
    # Where verl's own default is not of the declared type, the declaration is no guide.
    fits = plain and (actual in ("any", plain[1]) or (actual, plain[1]) == ("int", "float"))
    return plain[1] if plain and fits and plain[1] in _PLAIN_TYPES else "any"
