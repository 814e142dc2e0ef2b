"""Child processes, whose descendants never outlive this process, with their output and the trainer's companion."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from rlrun.runtime.launch_spec import LaunchSpec
from rlrun.runtime.secrets import Redactor, secret_values

GRACE_SECONDS = 10.0
FINISH_SECONDS = 60.0
COMPANION_LOG_FILE = "companion.log"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TAIL_BYTES = 65_536
_DRAIN_SECONDS = 5.0

Process = subprocess.Popen[bytes]


def start(
    command: Sequence[str],
    output: BinaryIO | int,
    *,
    keep: Sequence[int] = (),
    if_orphaned: int = signal.SIGTERM,
    adopts: bool = True,
) -> Process:
    """Start a child that inherits the descriptors in `keep`, and gets the signal `if_orphaned` if this process dies."""
    # torchrun and Ray put processes in sessions of their own; if their parents die they become ours, not init's.
    if adopts:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        pass_fds=keep,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, if_orphaned),
    )


def stop(child: Process, grace_seconds: float = GRACE_SECONDS) -> None:
    """Ask a child's group to end, then kill it."""
    if grace_seconds:
        _signal_group(child.pid, signal.SIGTERM)
        wait(child, grace_seconds)
    _signal_group(child.pid, signal.SIGKILL)
    child.wait()


def wait(child: Process, seconds: float) -> bool:
    """Wait up to `seconds` for a child, and return whether it has ended."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    return child.returncode is not None


def kill_descendants(spared: Collection[int] = ()) -> None:
    """Kill all descendants. The children of each one killed become ours, and are killed in the next round."""
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline:
        orphans = [pid for pid in children_of(os.getpid()) if pid not in spared]
        if not orphans:
            return
        for pid in orphans:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.01)


def reap_orphans(own: Collection[int]) -> None:
    """Reap the adopted processes that have ended. Over days, they would fill the process table."""
    if sys.platform == "linux":
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid not in own:
                os.waitpid(ended.si_pid, 0)


def children_of(parent: int) -> list[int]:
    children = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == parent:
                children.append(int(process.name))
    return children


class StopSignals:
    """A record of whether a stop signal has come, so that a second one cannot cut the clean-up short."""

    def __init__(self) -> None:
        self.received = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup a hang-up is ignored, and has to stay so.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._note)

    def _note(self, *_: object) -> None:
        self.received = True


class Relay:
    """A pipe that copies a process's output to the log, with its secrets masked."""

    def __init__(self, log: BinaryIO, secrets: Iterable[str]) -> None:
        self._log, self._redactor = log, Redactor(secrets)
        self._source, self.inlet = os.pipe()
        self.tail = b""
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Flush the remaining output. The writers must have exited."""
        os.close(self.inlet)
        self._thread.join(_DRAIN_SECONDS)

    def _carry(self) -> None:
        while chunk := os.read(self._source, _TAIL_BYTES):
            self._write(self._redactor.feed(chunk))
        self._write(self._redactor.feed(b""))
        os.close(self._source)

    def _write(self, data: bytes) -> None:
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        # If the log cannot be written the pipe is still emptied, or the trainer would hang on it.
        with contextlib.suppress(OSError, ValueError):
            self._log.write(data)
            self._log.flush()


@contextlib.contextmanager
def accompanied(run_dir: Path, spec: LaunchSpec) -> Iterator[list[int]]:
    """Run the companion, such as a metrics uploader, beside the trainer, and yield its process id if there is one.

    Closing its input tells it to finish. Nothing that it does can stop training.
    """
    with contextlib.ExitStack() as stack:
        pids = []
        if spec.companion:
            try:
                log = stack.enter_context((run_dir / COMPANION_LOG_FILE).open("ab"))
                relay = stack.enter_context(contextlib.closing(Relay(log, secret_values(spec.secrets).values())))
                companion = subprocess.Popen(
                    spec.companion,
                    stdin=subprocess.PIPE,
                    stdout=relay.inlet,
                    stderr=relay.inlet,
                    cwd=run_dir,
                    start_new_session=True,
                )
                stack.callback(_finish, companion)
                pids.append(companion.pid)
            except OSError as problem:
                print(f"{spec.companion[0]} could not be started: {problem}", file=sys.stderr)
        yield pids


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)


def _finish(companion: Process) -> None:
    assert companion.stdin is not None
    companion.stdin.close()
    wait(companion, FINISH_SECONDS)
    stop(companion, grace_seconds=0)
    kill_descendants()
