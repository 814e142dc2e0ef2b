"""What kind of thing each key under `native.verl` is."""

from __future__ import annotations

import re

from rlrun.backends import fixes
from rlrun.backends.mapping import native_settings
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue

LOGGING = re.compile(
    r"^trainer\.(logger|(project|experiment)_name|log_val_generations|(rollout|validation)_data_dir|val_before_train)$"
    r"|^hydra\.|profiler\.|\.profile_steps$|nsight|timeline_json|\.(prometheus|trace)\.|log_stats$|(nccl|center)_timeout$"
)
MEMORY_AND_SPEED = re.compile(
    r"_offload$|\.offload_policy$|workers$|^(ray_init|ray_kwargs|transfer_queue)\.|\.checkpoint_engine\.|\.recompute_"
    r"|\.(val_batch_size|use_remove_padding|use_torch_compile|use_fused_kernels|use_liger|use_shm|fsdp_size"
    r"|forward_prefetch|reshard_after_forward|max_num_batched_tokens|max_num_seqs|enforce_eager|free_cache_engine"
    r"|enable_chunked_prefill|enable_prefix_caching|layered_summon|load_format|log_prob_max_token_len_per_gpu"
    r"|log_prob_micro_batch_size_per_gpu"
    r"|entropy_checkpointing|entropy_from_logits_with_chunking)$"
)
_FILE = re.compile(r"(custom_reward_function|custom_cls)\.path$|\.(multi_turn|agent)\.\w+_path$")


def files(run: Run) -> dict[str, str]:
    """The rewards, tools and data set classes that native keys name, by key."""
    named = (setting for setting in native_settings(run) if _FILE.search(setting.name))
    return {keys[0]: str(value) for _, value, keys in named if not re.match(r"pkg://|<site\.", str(value))}


def key(name: str) -> str:
    return f"native.verl.{name}"


def count(run: Run, name: str, default: int = 0) -> int:
    """A native key's value if it is a whole number above 0. Any other has a finding of its own."""
    value = run.native_args.get(name)
    return value if type(value) is int and value > 0 else default


def setting(name: str, value: NativeValue) -> str:
    """An override to paste."""
    return fixes.assignment(key(name), value)


def removal(name: str) -> str:
    return fixes.removal(key(name))
