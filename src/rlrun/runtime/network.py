"""Where other nodes reach this one."""

from __future__ import annotations

import contextlib
import fcntl
import socket
import struct

_SIOCGIFADDR = 0x8915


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
    """All that a framework may call this node by."""
    name = socket.gethostname()
    return list(dict.fromkeys([*_addresses().values(), name, name.partition(".")[0], socket.getfqdn()]))


def free_ports(number: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(number)]
        for unbound in sockets:
            unbound.bind(("", 0))
        return [bound.getsockname()[1] for bound in sockets]


def _addresses() -> dict[str, str]:
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                found[name] = socket.inet_ntoa(
                    fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24]
                )
    return found
