"""Start a trainer so that neither it nor anything that it starts outlives the supervisor."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

GRACE_SECONDS = 10.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def start(command: Sequence[str], log: BinaryIO, lock: BinaryIO) -> subprocess.Popen[bytes]:
    # torchrun puts its ranks in sessions of their own; if it dies they become our children, not init's.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
        # The trainer shares the lock, so the run has an owner for as long as anything writes to it.
        pass_fds=[lock.fileno()],
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )


def stop(trainer: subprocess.Popen[bytes]) -> None:
    """Ask the trainer to end, then kill whatever is left of it."""
    _signal_group(trainer.pid, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        trainer.wait(GRACE_SECONDS)
    _signal_group(trainer.pid, signal.SIGKILL)
    trainer.wait()
    deadline = time.monotonic() + GRACE_SECONDS
    while (orphans := _children()) and time.monotonic() < deadline:
        for pid in orphans:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.01)


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _children() -> list[int]:
    children = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                children.append(int(process.name))
    return children


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)
