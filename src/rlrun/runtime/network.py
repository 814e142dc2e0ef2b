"""This node's addresses and free ports, and keeping a site's proxy out of the traffic within a run."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Iterable

_SIOCGIFADDR = 0x8915
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_EXCEPTIONS = ("no_proxy", "NO_PROXY")
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def own_address(interface: str | None) -> str:
    addresses = _addresses()
    if interface:
        if interface not in addresses:
            raise OSError(f"launcher.interface is {interface}, but only {', '.join(addresses)} have an address")
        return addresses[interface]
    candidates = list(addresses.values())
    with contextlib.suppress(OSError):
        candidates.insert(0, socket.gethostbyname(socket.gethostname()))
    # Some distributions map a machine's own name to a loopback address.
    return next((address for address in candidates if not address.startswith("127.")), "127.0.0.1")


def own_hosts() -> list[str]:
    """Return every address and name by which a framework may call this node."""
    name = socket.gethostname()
    return list(dict.fromkeys([*_addresses().values(), name, name.partition(".")[0], socket.getfqdn()]))


def free_ports(number: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(number)]
        for unbound in sockets:
            unbound.bind(("", 0))
        return [bound.getsockname()[1] for bound in sockets]


def has_proxy() -> bool:
    return any(value for name, value in os.environ.items() if name.lower() in _PROXIES)


def bypass_proxy(hosts: Iterable[str]) -> None:
    """Exempt these hosts from the proxy, through which slime would poll its engine for ever.

    Libraries differ in which of the two variables they read, so both get all hosts.
    """
    given = [host.strip() for name in _EXCEPTIONS for host in os.environ.get(name, "").split(",")]
    listed = "*" if "*" in given else ",".join(dict.fromkeys(filter(None, [*given, *_LOOPBACK, *hosts])))
    os.environ.update(dict.fromkeys(_EXCEPTIONS, listed))


def _addresses() -> dict[str, str]:
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found
