"""A way into a stock transformer's attention, for passes whose tokens are not one sequence."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""From a layer's queries, keys and values, as [head, token, channel], and its scaling, to [token, head, channel]."""


def logits_at(model: Any, places: Sequence[int], **inputs: Any) -> Tensor:
    """Compute logits only at these places of each row; over a large vocabulary, the others are expensive."""
    wanted = torch.tensor(places, dtype=torch.long, device=model.device)
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        return cast(Tensor, model(**inputs, use_cache=False, logits_to_keep=wanted).logits)
    return cast(Tensor, model(**inputs, use_cache=False).logits[:, wanted])


def logits_with(
    attend: Attend, model: Any, tokens: Sequence[int], positions: Sequence[int], places: Sequence[int]
) -> tuple[Tensor, list[int]]:
    """Run one row of tokens, where `attend` decides what each token sees.

    Return the logits of the distinct `places`, and each place's row in them.
    """
    row_of = {place: row for row, place in enumerate(dict.fromkeys(places))}
    input_ids, position_ids = torch.tensor([[tokens], [positions]], device=model.device)
    # Given a mask of four dimensions, the model builds none of its own.
    unused = torch.zeros(1, 1, 1, 1, dtype=model.dtype, device=model.device)
    inputs = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": unused}
    logits = logits_at(model, list(row_of), **inputs, rlrun_attend=attend)
    return logits.squeeze(0), [row_of[place] for place in places]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, rlrun_attend: Attend | None = None, **rest: Any
) -> Any:
    if rlrun_attend is None:
        return sdpa_attention_forward(module, query, key, value, *args, **rest)
    scaling = rest.get("scaling") or query.shape[-1] ** -0.5
    # Under autocast, rotary embeddings leave the queries and keys in fp32.
    query, key = query.squeeze(0).to(value.dtype), key.squeeze(0).to(value.dtype)
    return rlrun_attend(query, key, value.squeeze(0), scaling).unsqueeze(0), None


AttentionInterface.register("sdpa", _attention)
