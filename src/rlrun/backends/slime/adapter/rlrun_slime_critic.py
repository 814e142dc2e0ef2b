"""slime's `--custom-megatron-init-path`: keeps the critic's checkpoint inside the policy's of the same rollout.

slime gives both models the same --save and --load, so the critic would overwrite the policy. In one folder, the two
are also pruned, and resumed from, together.
"""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from typing import Any

import torch
from megatron.training import get_args
from slime.backends.megatron_utils import actor

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
MARKER = CHECKPOINTS / "latest_checkpointed_iteration.txt"


def install(_: Any) -> None:
    build, save = actor.initialize_model_and_optimizer, actor.save

    @functools.wraps(build)
    def build_from_own_folder(args: Any, role: str = "actor") -> Any:
        if role == "critic":
            # Its head is no embedding. slime says so only where it has a --megatron-config-path.
            args.untie_embeddings_and_output_weights = True
            if MARKER.exists():
                args.load = _folder(int(MARKER.read_text()))
            elif Path(args.load, "config.json").exists():
                _give_the_head_a_bias()
        return build(args, role)

    @functools.wraps(save)
    def save_in_own_folder(rollout: int, model: Any, *more: Any, **named: Any) -> None:
        if model[0].role == "critic":
            if rollout < get_args().num_critic_only_steps:
                return  # train.py has not saved the policy, so no run could resume from here.
            get_args().save = _folder(rollout)
        save(rollout, model, *more, **named)

    actor.initialize_model_and_optimizer, actor.save = build_from_own_folder, save_in_own_folder


def _give_the_head_a_bias() -> None:
    """Let a critic start from Hugging Face weights. slime's loader skips the head's weight, but fails on its bias."""
    loaders: Any = importlib.import_module("slime.backends.megatron_utils.hf_to_megatron")
    load = loaders.load_model_hf_weights

    def load_with_bias(args: Any, model: Any, path: Any, config: Any, find: Any) -> None:
        def find_or_zero(name: str, *more: Any) -> Any:
            return torch.zeros(1) if name.endswith("output_layer.bias") else find(name, *more)

        load(args, model, path, config, find_or_zero)

    loaders.load_model_hf_weights = load_with_bias


def _folder(rollout: int) -> str:
    return str(CHECKPOINTS / f"iter_{rollout:07d}" / "critic")
