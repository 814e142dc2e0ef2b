"""Hooks that make Megatron train the model that was given, on every token that it sampled."""

from __future__ import annotations

import re
from typing import Any

import torch
from rlrun_megatron_hooks import LOOP, Hook, arguments, around

_OF_A_LAYER = re.compile(r"(decoder\.layers|output_layer)\..*(weight|bias)")


class OtherModelError(Exception):
    """The checkpoint's weights do not match the configured architecture."""

    def __init__(self, how: str, names: set[str]) -> None:
        first, *others = sorted(names)
        more = f" and {len(others)} more" if others else ""
        super().__init__(f"The checkpoint is not of model.architecture: {how} {first}{more}.")


@around("megatron.core.models.common.language_module.language_module:LanguageModule.load_state_dict")
def _no_random_weights(load: Hook, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse missing weights. Megatron retries non-strictly, as old FP8 state needs, and trains them from random."""
    loaded = load(model, *args, **kwargs)
    if missing := {name for name, _ in model.named_parameters()} & set(loaded.missing_keys):
        raise OtherModelError("it lacks", missing)
    return loaded


@around("megatron.core.dist_checkpointing:load")
def _no_unread_weights(load: Hook, wanted: Any, folder: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse unused weights. Megatron silently skips layers that the model lacks, such as a tied model's head."""
    from megatron.core.dist_checkpointing import dict_utils, load_tensors_metadata

    models = [part for name, part in wanted.items() if name.startswith("model")]
    own = {shard.key for shard in dict_utils.nested_values(models) if hasattr(shard, "key")}
    of_ranks: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(of_ranks, own)
    asked = set().union(*of_ranks)
    matches = (_OF_A_LAYER.match(key) for key in load_tensors_metadata(str(folder)))
    stored = {match[0] for match in matches if match}
    if asked and stored - asked:
        raise OtherModelError("the model has no", stored - asked)
    return load(wanted, folder, *args, **kwargs)


@around("megatron.training.checkpointing:_maybe_setup_gpt_to_hybrid_load")
def _no_new_layers(pair_layers: Hook, args: Any, saved_args: Any, model: Any) -> Any:
    """Refuse new layers. A checkpoint with no layer pattern is read as a transformer's, so Mamba's start random."""
    if not vars(saved_args):  # Megatron Bridge saves no arguments.
        return None, False
    pairs, loads_optimizer = pair_layers(args, saved_args, model)
    if pairs and pairs.fresh_init:
        raise OtherModelError("it lacks", {f"decoder.layers.{number}" for number in pairs.fresh_init})
    return pairs, loads_optimizer


@around("megatron.core.models.gpt.gpt_model:GPTModel.__init__")
def _rope_factor(build: Hook, *args: Any, **kwargs: Any) -> None:
    """Pass the RoPE scaling factor. Before 0.21.0 the flag is parsed, but the model is built with a factor of 8."""
    from megatron.training import get_args

    build(*args, **kwargs | {"rope_scaling_factor": get_args().rope_scaling_factor})


@around("megatron.core.datasets.utils:compile_helpers")
def _no_compiler(_: Hook) -> None:
    """Skip the `make` that every start would run in the checkout, for datasets that the RL loop never builds."""


@around(f"{LOOP}:prepare_trajectories")
def _any_pad_token(prepare: Hook, *args: Any, **kwargs: Any) -> Any:
    """Give the tokenizer a pad token. Megatron refuses one without, and takes the id 0 for none."""
    tokenizer = arguments(prepare, args, kwargs)["tokenizer"]
    if tokenizer.library == "huggingface" and not tokenizer.pad:
        (tokenizer._tokenizer.pad_token,) = tokenizer._tokenizer.ids_to_tokens([tokenizer.vocab_size - 1])
    return prepare(*args, **kwargs)


@around(f"{LOOP}:get_ltor_masks_and_position_ids")
def _sampled_pad_tokens_count(mask: Hook, *args: Any, **kwargs: Any) -> Any:
    """Keep sampled pad tokens in the loss, or a model whose end token also pads would never learn to stop.

    Real padding is masked anyway, since it was not sampled.
    """
    return mask(*args, **kwargs | {"pad_mask_loss": False})


@around(f"{LOOP}:calculate_grpo_loss")
def _loss_in_fp32(compute: Hook, *args: Any, **kwargs: Any) -> Any:
    """Compute the loss in fp32. In bf16, a ratio near 1 moves by 0.008, and k3's rounding exceeds a small KL."""
    given = arguments(compute, args, kwargs)
    return compute(**{name: one.float() if torch.is_tensor(one) else one for name, one in given.items()})
