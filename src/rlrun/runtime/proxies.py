"""Keeps a site's proxy from between a run's own processes. slime would poll its engine through it for ever."""

from __future__ import annotations

import os
from collections.abc import Iterable

_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_EXCEPTIONS = ("no_proxy", "NO_PROXY")
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def is_set() -> bool:
    return any(value for name, value in os.environ.items() if name.lower() in _PROXIES)


def bypass(hosts: Iterable[str]) -> None:
    """Libraries differ in which of the two variables they read, so both get all."""
    given = [host.strip() for name in _EXCEPTIONS for host in os.environ.get(name, "").split(",")]
    listed = "*" if "*" in given else ",".join(dict.fromkeys(filter(None, [*given, *_LOOPBACK, *hosts])))
    os.environ.update(dict.fromkeys(_EXCEPTIONS, listed))
