"""What rlrun knows of the keys under `native.verl`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from rlrun.backends.mapping import native_settings, taken_native_keys
from rlrun.backends.verl import layout, settings
from rlrun.backends.verl.overrides import known_keys
from rlrun.backends.verl.settings import ACTOR, MODEL, ROLLOUT
from rlrun.config.schema import Run
from rlrun.findings import Finding, did_you_mean, error, warning

LOGGING = re.compile(
    r"^trainer\.(logger|(project|experiment)_name|log_val_generations|(rollout|validation)_data_dir|val_before_train)$"
    r"|^hydra\.|profiler\.|\.profile_steps$|nsight|timeline_json|\.(prometheus|trace)\.|log_stats$|(nccl|center)_timeout$"
)
MEMORY_AND_SPEED = re.compile(
    r"_offload$|\.offload_policy$|workers$|^(ray_init|ray_kwargs|transfer_queue)\.|\.checkpoint_engine\.|\.recompute_"
    r"|\.(val_batch_size|use_remove_padding|use_torch_compile|use_fused_kernels|use_liger|use_shm|fsdp_size"
    r"|forward_prefetch|reshard_after_forward|max_num_batched_tokens|max_num_seqs|enforce_eager|free_cache_engine"
    r"|enable_chunked_prefill|enable_prefix_caching|layered_summon|load_format|log_prob_max_token_len_per_gpu"
    r"|entropy_checkpointing|entropy_from_logits_with_chunking)$"
)
_FILE = re.compile(r"(custom_reward_function|custom_cls)\.path$|\.(multi_turn|agent)\.\w+_path$")
_FREE_FORM = re.compile(r"^hydra\.|(?<!val_)kwargs\.|\.override_\w+\.")

_RIVALS = {
    f"{ACTOR}.clip_ratio": "algorithm.clamp_eps_lower",
    f"{ACTOR}.grad_clip": "optim.grad_clip",
    f"{ACTOR}.ppo_micro_batch_size": "optim.micro_batch_size",
    f"{ACTOR}.ulysses_sequence_parallel_size": "model.parallel.context",
    f"{ACTOR}.optim.betas": "optim.adam_beta1",
    f"{ACTOR}.optim.clip_grad": "optim.grad_clip",
    f"{ACTOR}.optim.lr_warmup_steps_ratio": "optim.warmup_steps",
    f"{ACTOR}.optim.total_training_steps": "run.steps",
    f"{ACTOR}.optim.warmup_style": "optim.schedule",
    f"{MODEL}.enable_gradient_checkpointing": "model.recompute",
    f"{MODEL}.lora_rank": "model.lora.rank",
    f"{MODEL}.lora.rank": "model.lora.rank",
    f"{ROLLOUT}.prompt_length": "rollout.max_prompt_tokens",
    f"{ROLLOUT}.response_length": "rollout.max_response_tokens",
    f"{ROLLOUT}.multi_turn.enable": "rollout.max_turns",
    f"{ROLLOUT}.val_kwargs.do_sample": "rollout.eval_temperature",
    f"{ROLLOUT}.nnodes": "rollout.separate_gpus",
}
"""Keys that would restate or undo a Run key, in the dialects and engines where it does not become them."""

_MOVED = {
    "custom_reward_function.": "reward.custom_reward_function.",
    "sandbox_fusion.": "reward.sandbox_fusion.",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_kwargs.": "reward.reward_kwargs.",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.": "reward.reward_model.",
}
"""Old spellings, which 0.9.1 accepts and never reads."""


def files(run: Run) -> dict[str, str]:
    """The rewards, tools and data set classes that native keys name, by key."""
    named = (setting for setting in native_settings(run) if _FILE.search(setting.name))
    return {keys[0]: str(value) for _, value, keys in named if not re.match(r"pkg://|<site\.", str(value))}


def check(run: Run) -> Iterator[Finding]:
    taken = list(taken_native_keys(run, settings.decided(run, Path()), _RIVALS))
    yield from taken
    refused = {finding.keys[0] for finding in taken}
    for name, value, (key,) in native_settings(run):
        if name == f"{ACTOR}.strategy" and (value == "megatron") != layout.on_megatron(run):
            yield error(
                "native-key-taken", f"{key} is decided by backend.engine. Set that instead.", key, "backend.engine"
            )
        elif key not in refused and not run.backend.entrypoint:  # A fork may read any key.
            yield from _unread(run, name, key)
    for key, path in files(run).items():
        if not os.path.isabs(path) and not run.backend.checkout:
            message = f"{key} is {path}, but verl starts in the run's folder. Give an absolute path."
            yield error("bad-value", message, key)
    if run.algorithm.dynamic_sampling or run.rollout.asynchronous:
        key = "native.verl.trainer.use_v1"
        if run.own_native.get("trainer.use_v1") is False:
            yield error("conflict", f"Only the V1 trainer filters groups or runs asynchronously. Use {key}=true.", key)


def _unread(run: Run, name: str, key: str) -> Iterator[Finding]:
    known = known_keys(run)
    old = next((old for old in _MOVED if name.startswith(old)), None)
    if old and not layout.is_legacy(run):
        new = f"native.verl.{_MOVED[old]}{name.removeprefix(old)}"
        yield error("ignored-key", f"verl {layout.CURRENT} accepts {key}, but never reads it. Write {new}.", key)
    elif name not in known and not _FREE_FORM.search(name):
        message = (
            f"{key} is not in the config of verl {run.backend.version} with {run.training_engine}, which may ignore "
            f"or refuse it.{did_you_mean(name, known, 'native.verl.')}"
        )
        yield warning("unknown-native-key", message, key)


def sizes_its_own_ray(run: Run) -> list[str]:
    """The keys that `ray.init` refuses once a cluster is there."""
    return [
        name for name in run.own_native if re.search(r"ray_init\.(num_[cg]pus|resources|object_store_memory)", name)
    ]
