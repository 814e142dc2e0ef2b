"""A backend turns a Run into a trainer's command. Each has a folder, and only this table names them."""

from __future__ import annotations

import importlib
from functools import cache

from rlrun.backends.base import Backend
from rlrun.findings import RlrunError, error

_MODULES = {"embedded": "rlrun.backends.embedded.backend", "megatron": "rlrun.backends.megatron.backend"}


def names() -> list[str]:
    return list(_MODULES)


@cache
def get(name: str) -> Backend:
    if name not in _MODULES:
        message = f"backend.name is {name}, but must be one of {', '.join(names())}. Extend one in `defaults`."
        raise RlrunError(error("bad-value", message, "backend.name"))
    backend: Backend = importlib.import_module(_MODULES[name]).BACKEND
    return backend
