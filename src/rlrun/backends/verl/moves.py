"""Where the keys of older releases, and so of most scripts and advice, are in verl 0.9.1."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun.backends.verl.settings import ACTOR, MODEL, REF, ROLLOUT

REMOVED = ""

_STILL_ACCEPTED = ("custom_reward_function.", "sandbox_fusion.", "reward_model.")
"""Sections that compose, though `main_ppo` no longer calls `migrate_legacy_reward_impl` on them."""

_MOVES = {
    "custom_reward_function.": "reward.custom_reward_function.",
    "sandbox_fusion.": "reward.sandbox_fusion.",
    "reward_manager.": "reward.reward_manager.",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_loop_source": "reward.reward_manager.source",
    "reward_model.reward_loop_module_path": "reward.reward_manager.module.path",
    "reward_model.reward_loop_class_name": "reward.reward_manager.module.name",
    "reward_model.reward_kwargs.": "reward.reward_kwargs.",
    "reward_model.sandbox_fusion.": "reward.sandbox_fusion.",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.": "reward.reward_model.",
    "ray_init.timeline_json_file": "ray_kwargs.timeline_json_file",
    "ray_init.": "ray_kwargs.ray_init.",
    "trainer.val_generations_to_log_to_wandb": "trainer.log_val_generations",
    "trainer.profile_steps": "global_profiler.steps",
    "trainer.controller_nsight_options.": "global_profiler.global_tool_config.nsys.controller_nsight_options.",
    "trainer.worker_nsight_options.": "global_profiler.global_tool_config.nsys.worker_nsight_options.",
    "trainer.npu_profile.options.": f"{ACTOR}.profiler.tool_config.npu.",
    "actor_rollout_ref.profiler.": f"{ACTOR}.profiler.",
    "algorithm.rollout_is": "algorithm.rollout_correction.rollout_is",
    "algorithm.rollout_is_threshold": "algorithm.rollout_correction.rollout_is_threshold",
    "critic.model.fsdp_config.": "critic.fsdp.",
    f"{ACTOR}.checkpoint.contents": f"{ACTOR}.checkpoint.save_contents",
    f"{ACTOR}.router_replay.": f"{ACTOR}.megatron.router_replay.",
    f"{REF}.router_replay.": f"{REF}.megatron.router_replay.",
    f"{ROLLOUT}.multi_turn.max_turns": f"{ROLLOUT}.multi_turn.max_assistant_turns",
    f"{ROLLOUT}.update_weights_bucket_megabytes": f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
    **dict.fromkeys(
        [
            *(f"{role}.{name}" for role in (ACTOR, REF) for name in ("load_weight", "megatron.grad_offload")),
            *(f"algorithm.rollout_is_{name}" for name in ("threshold_lower", "mode", "level", "veto_threshold")),
            "algorithm.rollout_correction.rollout_rs_threshold_lower",
            "algorithm.rollout_correction.rollout_token_veto_threshold",
            f"{MODEL}.gradient_checkpointing_kwargs.",
            f"{ROLLOUT}.multi_turn.interaction_config_path",
            "trainer.use_legacy_worker_impl",
            "data.sampler.",
            "data.datagen.",
        ],
        REMOVED,
    ),
}
"""A name that ends in a dot is a section. The first that matches counts."""


def newer_name(name: str) -> str | None:
    return next((new and new + name.removeprefix(old) for old, new in _MOVES.items() if _covers(old, name)), None)


def older_names(name: str) -> Iterator[str]:
    return (old + name.removeprefix(new) for old, new in _MOVES.items() if _covers(new, name))


def is_still_accepted(name: str) -> bool:
    return name.startswith(_STILL_ACCEPTED)


def _covers(entry: str, name: str) -> bool:
    return name.startswith(entry) if entry.endswith(".") else name == entry
