"""Wraps functions of Megatron's. A target is `MODULE:NAME` or `MODULE:CLASS.NAME`, and none may be missing."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

TRAINED_COMMIT = "d98e8a64"
LOOP = "megatron.rl.rl_utils"

Hook = Callable[..., Any]
"""A function that takes the original function, and then the original's arguments."""

_HOOKS: list[tuple[str, Hook]] = []
_RELIED_ON: list[str] = []


class MegatronChangedError(Exception):
    """The installed Megatron lacks something that rlrun hooks into."""

    def __init__(self, how: str) -> None:
        super().__init__(f"Use Megatron-LM at {TRAINED_COMMIT}: rlrun cannot hook into this one, {how}.")


def around(target: str) -> Callable[[Hook], Hook]:
    def register(hook: Hook) -> Hook:
        _HOOKS.append((target, hook))
        return hook

    return register


def rely_on(*targets: str) -> None:
    """Require that these targets exist, such as overridden methods, which would otherwise never be called."""
    _RELIED_ON.extend(targets)


def check() -> None:
    targets = dict.fromkeys([*(target for target, _ in _HOOKS), *_RELIED_ON])
    if missing := [target for target in targets if not hasattr(*_place(target))]:
        raise MegatronChangedError(f"which lacks {', '.join(missing)}")


def install() -> None:
    """Install all hooks. Of two on one target, the earlier is the outer."""
    check()
    for target, hook in reversed(_HOOKS):
        wrap(*_place(target), hook)


def wrap(owner: Any, name: str, hook: Hook) -> None:
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, hooked)


def arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """Return a call's arguments by name, however they were passed."""
    return dict(inspect.signature(function).bind(*args, **kwargs).arguments)


def _place(target: str) -> tuple[object, str]:
    """Return a target's owner, or None if it is gone, and its name. A missing dependency of Megatron's still raises."""
    module, _, path = target.partition(":")
    *classes, name = path.split(".")
    try:
        owner: object = importlib.import_module(module)
    except ModuleNotFoundError as problem:
        if not f"{module}.".startswith(f"{problem.name}."):
            raise
        owner = None
    for one in classes:
        owner = getattr(owner, one, None)
    return owner, name if owner else target
