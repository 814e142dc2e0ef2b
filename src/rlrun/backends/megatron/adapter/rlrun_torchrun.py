"""Runs torchrun so that it listens on one address, and waits for ranks that save on SIGTERM.

python rlrun_torchrun.py -m torch.distributed.run ARGUMENTS
"""

from __future__ import annotations

import importlib
import os
import signal
import socket
import sys
from typing import Any

from rlrun_megatron_engine import ADDRESS
from rlrun_megatron_hooks import Hook, wrap

_LOCAL_ADDRESS = "--local-addr="


def main() -> None:
    _, module, *words = sys.argv[1:]
    torchrun = importlib.import_module(module)
    if "--standalone" in words:
        words.insert(0, f"{_LOCAL_ADDRESS}127.0.0.1")
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    address = next((word.removeprefix(_LOCAL_ADDRESS) for word in words if word.startswith(_LOCAL_ADDRESS)), None)
    if address:
        os.environ[ADDRESS] = address
        _listen_only_on(address)
    if "--exit-signal-handler" in words:
        _wait_for_the_save()
    torchrun.main(words)


def _listen_only_on(address: str) -> None:
    """Give each TCPStore a bound socket. Without one it listens on every interface, whatever its host name."""

    def bound(store: Hook, host_name: str, port: int, **options: Any) -> Any:
        if options.get("is_master"):
            listener = socket.create_server((address, port), backlog=socket.SOMAXCONN)
            host_name, port = listener.getsockname()
            options["master_listen_fd"] = listener.detach()
        return store(host_name, port, **options)

    rendezvous = importlib.import_module("torch.distributed.elastic.rendezvous.c10d_rendezvous_backend")
    for module in (rendezvous, sys.modules["torch.distributed"]):
        wrap(module, "TCPStore", bound)


def _wait_for_the_save() -> None:
    """Ignore SLURM's SIGTERM, on which torchrun kills its ranks in 30 s. Its parent signals them, and later ends it."""
    parent = os.getppid()

    def unless_supervised(leave: Hook, number: int, frame: object) -> None:
        if number != signal.SIGTERM or os.getppid() != parent:
            leave(number, frame)

    agent = importlib.import_module("torch.distributed.elastic.multiprocessing.api")
    wrap(agent, "_terminate_process_handler", unless_supervised)


if __name__ == "__main__":
    main()
