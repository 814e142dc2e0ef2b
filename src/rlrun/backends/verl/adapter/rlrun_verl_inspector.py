"""Puts a list of overrides before the installed verl's config and its checks."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from types import SimpleNamespace
from typing import Any
from unittest import mock

from rlrun_source_tree import SourceTree
from rlrun_verl_keys import ENTRYPOINT, read

describe = read  # Nothing in verl's keys needs an import.


def parse(case: dict[str, Any]) -> None:
    tree = SourceTree.of(case, "verl")
    flags = dict(arg.split("=", 1) for arg in case["args"] if arg.startswith("--"))
    args = [arg for arg in case["args"] if not arg.startswith("--")]
    config = tree.hydra_config(case["entrypoint"], flags.get("--config-path"), flags.get("--config-name"))
    if config is None:  # A fork may take its own keys out before verl's code sees them.
        config = tree.hydra_config(ENTRYPOINT, None, flags.get("--config-name"))
        known = {name for table in read(case)["tables"].values() for name in table}
        args = [arg for arg in args if arg.lstrip("+").partition("=")[0] in known]
    validate(tree.compose(config, args))


def validate(config: Any) -> None:
    """Run the checks of `main_ppo`, and then build what its workers build once they are up."""
    if "_target_" not in config.actor_rollout_ref.actor:
        from verl.trainer.ppo.ray_trainer import RayPPOTrainer

        uses_reference = config.algorithm.use_kl_in_reward or config.actor_rollout_ref.actor.use_kl_loss
        has_critic = config.algorithm.adv_estimator == "gae"
        trainer = SimpleNamespace(config=config, use_reference_policy=uses_reference, use_critic=has_critic)
        RayPPOTrainer._validate_config(trainer)
        return
    from hydra.utils import get_class
    from verl.trainer.ppo import core_algos
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    roles, uses_reference = config.actor_rollout_ref, need_reference_policy(config)
    with mock.patch("verl.workers.config.HFModelConfig.__post_init__"):  # It would load the critic's tokenizer.
        validate_config(config, uses_reference, need_critic(config))
    omega_conf_to_dataclass(roles.rollout)
    if uses_reference:
        omega_conf_to_dataclass(_as_an_actor(roles.ref))
    # Building this one would load a tokenizer.
    if "_target_" in roles.model:
        fields = {field.name for field in dataclasses.fields(get_class(roles.model["_target_"]))}
        if unknown := set(roles.model) - fields:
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
