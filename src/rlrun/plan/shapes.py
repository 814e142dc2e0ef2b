"""Whether two descriptions of a model could be of the same weights."""

from __future__ import annotations

from rlrun.config.architecture import Architecture

_SIZES = ("family", "layers", "hidden_size", "attention_heads", "kv_heads")


def differing_size(first: Architecture | None, second: Architecture | None) -> str | None:
    """The first field that tells them apart. None also if either is unknown."""
    if first is None or second is None:
        return None
    return next((name for name in _SIZES if getattr(first, name) != getattr(second, name)), None)
