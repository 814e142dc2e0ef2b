"""Describe an RL post-training experiment once, check it before it queues, and run it.

From Python: `dry_run`, `train`, `load_runs` and `load_steps`.
"""

__version__ = "0.1.0"
__all__ = ["RlrunError", "dry_run", "load_runs", "load_steps", "train"]


def __getattr__(name: str) -> object:
    """The API is imported on first use, since every command and every Tab imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'rlrun' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module("rlrun.api"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
