"""A node's environment: the trainer's variables and limits, the node's addresses and ports, and a site's proxy."""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import socket
import struct
import subprocess
from collections.abc import Collection, Iterable
from pathlib import Path

_SOURCE_AND_LIST = 'for script; do . "$script" >&2; done; exec env -0'
_OPEN_FILES = 65_536
_SIOCGIFADDR = 0x8915
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_EXCEPTIONS = ("no_proxy", "NO_PROXY")
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def prepare(python: str, run_variables: Collection[str]) -> None:
    allow_open_files()
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    # SLURM sets all three, and verl refuses to see more than one.
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        for name in {"ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"} - {*run_variables}:
            os.environ.pop(name, None)
    os.environ.update({name: value for name, value in activation(python).items() if name not in run_variables})


def activation(python: str) -> dict[str, str]:
    """Return the variables that activate an interpreter's virtual or conda environment.

    Frameworks call `ninja` and `nvcc` by name, and conda packages set variables from scripts.
    """
    if not os.path.isabs(python):
        return {}
    programs = Path(python).parent
    prefix = programs.parent
    path = {"PATH": os.pathsep.join([str(programs), os.environ.get("PATH", os.defpath)])}
    if (prefix / "pyvenv.cfg").exists():
        return {**path, "VIRTUAL_ENV": str(prefix)}
    if not (prefix / "conda-meta").is_dir() or os.environ.get("CONDA_PREFIX") == str(prefix):
        return {}
    variables = {**path, "CONDA_PREFIX": str(prefix)}
    if scripts := sorted(prefix.glob("etc/conda/activate.d/*.sh")):
        command = ["bash", "-c", _SOURCE_AND_LIST, "activate", *map(str, scripts)]
        listing = subprocess.run(command, env={**os.environ, **variables}, stdout=subprocess.PIPE).stdout
        entries = (os.fsdecode(entry).partition("=") for entry in listing.split(b"\0") if entry)
        variables.update({name: value for name, _, value in entries})
    return variables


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


def allow_open_files() -> None:
    # Each sample in flight is a connection. SLURM passes the login shell's limit on, and `ray start` keeps it.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _addresses() -> dict[str, str]:
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found
