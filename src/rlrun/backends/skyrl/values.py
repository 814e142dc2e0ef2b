"""The values that a native key takes. SkyRL's parser checks none, so most wrong ones fail only in a worker."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from rlrun.backends.fixes import meant
from rlrun.backends.skyrl.dialects import Dialect
from rlrun.backends.skyrl.key_table import Key
from rlrun.config.overrides import format_value
from rlrun.config.types import NativeValue

_DTYPES = ("bf16", "bfloat16", "fp16", "float16", "fp32", "float32")
# Each pattern matches the end of a key. Those without a comment are in SkyRL's validator, or in its config classes.
_CHOICES: Mapping[str, tuple[str, ...]] = {
    "trainer.logger": ("console", "wandb", "tensorboard", "mlflow", "swanlab"),  # tracking.py, Tracking.__init__
    "kl_ctrl.type": ("fixed", "adaptive"),  # ppo_utils.py, get_kl_controller
    "chat_template.source": ("name", "file"),  # generators/utils.py, get_custom_chat_template
    r"mixed_precision.\w+": _DTYPES,  # fsdp_utils.py, PrecisionType.to_dtype
    "sequence_parallel_backend": ("ulysses",),
    "sequence_mask_metric": ("product", "geometric"),
    "cispo_anchor": ("old", "rollout"),
    "dppo_type": ("binary_tv", "binary_kl"),
    "fused_lm_head_logprob_backend": ("torch", "triton"),
    "distributed_executor_backend": ("ray", "mp"),
    "fp8_weight_sync_mode": ("blockwise", "mxfp8", "auto"),
    "speculative_config.method": ("mtp",),
    "lora.sync_mode": ("disk", "memory"),
    "torch_profiler_config.activities": ("cpu", "cuda"),
    "torch_profiler_config.export_type": ("chrome_trace", "stacks"),
    # weight_sync/__init__.py, get_transfer_strategy, takes any other word for nccl.
    "inference_engine.weight_sync_backend": ("nccl", "delta", "sharded_rdt"),
}
_RANGES: Mapping[str, tuple[float, float]] = {
    r"\w+_parallel_size|\w+_batch_size(_per_gpu)?|max_num_seqs|max_num_batched_tokens|max_loras": (1, math.inf),
    "logprobs_chunk_size|vocab_entropy_chunk_memory_mb|save_every_n_ranks|num_speculative_tokens": (1, math.inf),
    "kl_ctrl.horizon|torch_profiler_config.active": (1, math.inf),
    "num_workers|max_env_workers|vocab_entropy_chunk_size|max_staleness_steps": (0, math.inf),
    "torch_profiler_config.(skip_first|wait|warmup|repeat)": (0, math.inf),
    "lora.dropout|min_p": (0, 1),  # torch's Dropout, and vLLM's SamplingParams
    "top_k": (-1, math.inf),  # vLLM's SamplingParams
}
_KIND_NAMES = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "text"}


def objection(name: str, key: Key, value: NativeValue, dialect: Dialect) -> str | None:
    """What the key takes, if not this value."""
    takes_several_loggers = dialect.is_legacy and name == "trainer.logger"
    if not (key.takes(value) or takes_several_loggers):
        return " or ".join(_KIND_NAMES.get(kind, "a list") for kind in key.kinds)
    items = value if isinstance(value, list) else [value]
    if (choices := _choices(name)) and not (items and all(item in choices for item in items)):
        return " or ".join(map(format_value, choices))
    low, high = _range(name, dialect)
    if any(isinstance(item, int | float) and not low <= item <= high for item in items):
        return f"{low:g} or more" if high == math.inf else f"{low:g}" if low == high else f"{low:g} to {high:g}"
    return None


def nearest(name: str, key: Key, value: NativeValue, dialect: Dialect) -> NativeValue | None:
    """The acceptable value that was most likely meant, if there is one."""
    low, high = _range(name, dialect)
    if isinstance(value, int | float) and not low <= value <= high:
        value = low if value < low else high
    found = meant(value, lambda guess: not objection(name, key, guess, dialect), _choices(name))
    is_any_text = key.kinds == ("str",) and not _choices(name)
    return format_value(value) if found is None and is_any_text else found


def _choices(name: str) -> tuple[str, ...]:
    return next((choices for pattern, choices in _CHOICES.items() if _ends_with(name, pattern)), ())


def _range(name: str, dialect: Dialect) -> tuple[float, float]:
    if name == "generator.sampling_params.logprobs":
        return 0, 0 if dialect.is_legacy else 1
    return next((ends for pattern, ends in _RANGES.items() if _ends_with(name, pattern)), (-math.inf, math.inf))


def _ends_with(name: str, pattern: str) -> bool:
    """What is inside a mapping that SkyRL hands on belongs to another library."""
    return "_kwargs." not in name and re.search(rf"(^|\.)({pattern})$", name) is not None
