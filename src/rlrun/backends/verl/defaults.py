"""verl's own values for the keys that rlrun writes or derives from. A test holds them equal to its configs."""

from __future__ import annotations

from typing import Any

from rlrun.backends.verl import layout
from rlrun.backends.verl.settings import ACTOR, MODEL, ROLLOUT

_SHARED: dict[str, dict[str, Any]] = {
    "data": {
        "train_files": "~/data/rlhf/gsm8k/train.parquet",
        "val_files": "~/data/rlhf/gsm8k/test.parquet",
        "train_batch_size": 1024,
        "max_prompt_length": 512,
        "max_response_length": 512,
        "shuffle": True,
        "truncation": "error",
        "filter_overlong_prompts": False,
    },
    "algorithm": {
        "adv_estimator": "gae",
        "norm_adv_by_std_in_grpo": True,
        "use_kl_in_reward": False,
        "kl_penalty": "kl",
        "kl_ctrl.type": "fixed",
        "kl_ctrl.kl_coef": 0.001,
    },
    ACTOR: {
        "ppo_mini_batch_size": 256,
        "ppo_epochs": 1,
        "use_dynamic_bsz": False,
        "ppo_max_token_len_per_gpu": 16384,
        "policy_loss.loss_mode": "vanilla",
        "clip_ratio": 0.2,
        "clip_ratio_low": 0.2,
        "clip_ratio_high": 0.2,
        "clip_ratio_c": 3.0,
        "loss_agg_mode": "token-mean",
        "entropy_coeff": 0,
        "use_kl_loss": False,
        "kl_loss_coef": 0.001,
        "kl_loss_type": "low_var_kl",
        "shuffle": False,
        "optim.lr": 1e-6,
        "optim.weight_decay": 0.01,
        "optim.lr_warmup_steps": -1,
        "optim.lr_warmup_steps_ratio": 0.0,
    },
    ROLLOUT: {
        "n": 1,
        "temperature": 1.0,
        "top_p": 1,
        "top_k": -1,
        "tensor_model_parallel_size": 2,
        "gpu_memory_utilization": 0.5,
        "max_num_batched_tokens": 8192,
        "val_kwargs.n": 1,
        "val_kwargs.top_p": 1.0,
        "val_kwargs.temperature": 0,
        "val_kwargs.do_sample": False,
        "multi_turn.enable": False,
    },
    "trainer": {
        "nnodes": 1,
        "n_gpus_per_node": 8,
        "total_epochs": 30,
        "test_freq": -1,
        "save_freq": -1,
        "critic_warmup": 0,
        "val_before_train": True,
        "resume_mode": "auto",
        "default_hdfs_dir": None,
    },
}
_FSDP = {
    f"{ACTOR}.fsdp_config.optimizer_offload": False,
    f"{ACTOR}.grad_clip": 1.0,
    f"{ACTOR}.ulysses_sequence_parallel_size": 1,
    f"{MODEL}.enable_gradient_checkpointing": True,
    f"{MODEL}.lora_rank": 0,
    f"{MODEL}.lora_alpha": 16,
}
_CURRENT = {
    "algorithm.filter_groups.enable": False,
    "algorithm.rollout_correction.rollout_is_threshold": 2.0,
    "trainer.v1.trainer_mode": "sync",
    f"{ACTOR}.optim.betas": [0.9, 0.999],
    f"{ACTOR}.optim.clip_grad": 1.0,
    f"{MODEL}.use_remove_padding": True,
    f"{ROLLOUT}.seed": 42,
    f"{ROLLOUT}.calculate_log_probs": True,
}
_OWN: dict[tuple[str, str], dict[str, Any]] = {
    (layout.LEGACY, "fsdp"): {
        **_FSDP,
        f"{ACTOR}.optim.warmup_style": "constant",
        f"{MODEL}.use_remove_padding": False,
        f"{ROLLOUT}.name": "vllm",
    },
    (layout.CURRENT, "fsdp"): {
        **_FSDP,
        **_CURRENT,
        f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size": 1,
        f"{ACTOR}.optim.lr_scheduler_type": "constant",
    },
    (layout.CURRENT, "megatron"): {
        **_CURRENT,
        **{f"{ACTOR}.megatron.{kind}_parallel_size": 1 for kind in ("tensor_model", "pipeline_model", "expert_model")},
        f"{ACTOR}.megatron.context_parallel_size": 1,
        f"{ACTOR}.megatron.optimizer_offload": False,
        f"{ACTOR}.megatron.seed": 42,
        f"{ACTOR}.optim.lr_decay_style": "constant",
        f"{MODEL}.lora.rank": 0,
        f"{MODEL}.lora.alpha": 32,
    },
}
OUTSIDE_THE_CONFIG = {
    f"{ACTOR}.optim.betas": [0.9, 0.999],
    f"{ACTOR}.optim.override_optimizer_config.adam_beta1": 0.9,
    f"{ACTOR}.optim.override_optimizer_config.adam_beta2": 0.999,
    f"{ACTOR}.optim.override_optimizer_config.adam_eps": 1e-8,
    f"{ACTOR}.optim.override_optimizer_config.eps": 1e-8,
    f"{ROLLOUT}.name": "vllm",
}
"""The optimisers' own, and the engine of every release that had a default one."""


def defaults(version: str, engine: str) -> dict[str, Any]:
    shared = {f"{section}.{name}": value for section, values in _SHARED.items() for name, value in values.items()}
    return OUTSIDE_THE_CONFIG | shared | _OWN.get((version, engine), {})
