"""Keeps a model's embedding and its head one tensor in SkyRL's FSDP workers.

SkyRL moves the model to the meta device before it shards it, which gives each of the two a tensor of its own. They
would then train apart, while vLLM and the saved config take them to be the same.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

_STRATEGY = "skyrl.backends.skyrl_train.distributed.fsdp_strategy"
_TRAINED_APART = (
    "This checkpoint has trained the model's tied embedding and head apart, so it cannot be resumed. "
    "run.init_from=RUN starts from its weights, and --fresh starts again."
)


def keep_embeddings_tied() -> None:
    strategy: Any = sys.modules.get(_STRATEGY)
    if strategy is None:  # The Megatron engine ties them itself.
        return
    shard, fill = strategy.apply_fsdp2, strategy.fsdp2_load_full_state_dict
    load = strategy.FSDPStrategy.load_checkpoint

    @functools.wraps(shard)
    def tie_and_shard(model: Any, *args: Any, **kwargs: Any) -> Any:
        return shard(_tied(model), *args, **kwargs)

    @functools.wraps(fill)
    def fill_and_tie(*args: Any, **kwargs: Any) -> Any:
        return _tied(fill(*args, **kwargs))  # Filling meta tensors unties them again for the optimiser.

    @functools.wraps(load)
    def load_or_explain(*args: Any, **kwargs: Any) -> Any:
        try:
            return load(*args, **kwargs)
        except ValueError as problem:
            if "size of optimizer's group" in str(problem):
                raise RuntimeError(_TRAINED_APART) from problem
            raise

    strategy.apply_fsdp2, strategy.fsdp2_load_full_state_dict = tie_and_shard, fill_and_tie
    strategy.FSDPStrategy.load_checkpoint = load_or_explain


def _tied(model: Any) -> Any:
    if model.get_input_embeddings().weight.requires_grad:  # Under LoRA both are frozen, and stay equal.
        model.tie_weights()
    return model
