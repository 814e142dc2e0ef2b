"""Finds out whether a model can be given a trie, by trying one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rlrun.embedded.layouts import PaddedLayout, TrieLayout
from rlrun.embedded.samples import Sample, Sampler


def can_share_prefixes(model: Any) -> bool:
    """Whether a trie gives this model the log-probabilities that it gives padded rows."""
    config = model.config.get_text_config()
    # A window counts places in the input, not positions, and only shows on inputs longer than the trial's.
    layer_types = getattr(config, "layer_types", None)
    windowed = set(layer_types) != {"full_attention"} if layer_types else getattr(config, "sliding_window", None)
    if windowed or config._attn_implementation != "sdpa":
        return False
    trial = [Sample(prompt, 2, [die] * 2) for prompt, die in (([1, 2, 3], 0.1), ([1, 2, 3], 0.9), ([5, 2], 0.5))]
    with torch.no_grad(), _InFp32():
        try:
            TrieLayout(model, 64).generate(trial, Sampler(frozenset()))
            scored = TrieLayout(model, 64).log_probs(trial, 1.0).cpu()
        except Exception:  # Models refuse a 4D mask in too many ways to list.
            return False
        expected = PaddedLayout(model, 64).log_probs(trial, 1.0).cpu()
    sampled = torch.tensor([log_prob for sample in trial for log_prob in sample.log_probs])
    return all(torch.allclose(found, expected, atol=1e-3, rtol=0) for found in (sampled, scored))


class _InFp32(TorchFunctionMode):
    """Widens bf16 weights one at a time, as they are used. In bf16, rounding looks as large as a wrong mask."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__get__", "is_floating_point"):  # These read no numbers.
            return func(*args)
        return func(*map(_widened, args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.dtype == torch.bfloat16 else value
