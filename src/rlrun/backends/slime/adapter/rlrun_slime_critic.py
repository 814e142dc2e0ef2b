"""slime's `--custom-megatron-init-path`: keeps the critic's checkpoint inside the policy's of the same rollout.

slime gives both models the same --save and --load, so the critic would overwrite the policy. In one folder, the two
are also pruned, and resumed from, together.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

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
        return build(args, role)

    @functools.wraps(save)
    def save_in_own_folder(rollout: int, model: Any, *more: Any, **named: Any) -> None:
        if model[0].role == "critic":
            if rollout < get_args().num_critic_only_steps:
                return  # train.py has not saved the policy, so no run could resume from here.
            get_args().save = _folder(rollout)
        save(rollout, model, *more, **named)

    actor.initialize_model_and_optimizer, actor.save = build_from_own_folder, save_in_own_folder


def _folder(rollout: int) -> str:
    return str(CHECKPOINTS / f"iter_{rollout:07d}" / "critic")
