"""How the supervisor and the nodes of one attempt talk: by small files in the run folder, which all of them see."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rlrun.runtime.files import write_atomically
from rlrun.runtime.state import SILENT_SECONDS

SAVE, HALT, HEAD = "save", "halt", "head"
CHECK_IMAGE, IMAGE_CHECKED = "check-image", "image-checked"
_OUTCOME, _HOSTS = "outcome-", "hosts-"


@dataclass(frozen=True)
class Outcome:
    """How a process of an attempt ended."""

    status: int
    """The exit status, or minus the signal."""
    reason: str
    lost_a_process: bool = False
    """Whether something was killed, which is more often the machine's doing than the code's."""
    time: float = field(default_factory=time.time)
    is_final: bool = False
    """Whether another attempt would end in the same way."""

    @classmethod
    def of(cls, who: str, status: int) -> Outcome:
        if status == -signal.SIGKILL:
            return cls(status, f"{who} was killed (SIGKILL), by hand or for lack of memory", True)
        if status < 0:
            return cls(status, f"{who} was ended by signal {-status} ({signal.strsignal(-status)})", True)
        return cls(status, f"{who} exited with status {status}")


class Mailbox:
    """The folder through which one attempt's supervisor and nodes exchange messages."""

    def __init__(self, run_dir: Path, attempt: int) -> None:
        self.path = run_dir / f".attempt-{attempt}"
        self._last_seen = time.monotonic()

    def open(self) -> None:
        for stale in self.path.parent.glob(".attempt-*"):
            shutil.rmtree(stale, ignore_errors=True)
        self.path.mkdir(mode=0o700, exist_ok=True)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def post(self, name: str, value: object = None) -> None:
        write_atomically(self.path / name, json.dumps(value))

    def names(self) -> list[str]:
        """List the messages, since NFS caches a missing file but not a listing. A closed mailbox says to halt."""
        with contextlib.suppress(OSError):
            names, self._last_seen = os.listdir(self.path), time.monotonic()
            return names
        with contextlib.suppress(OSError):
            if self.path.name not in os.listdir(self.path.parent):
                return [HALT]
        return [HALT] if time.monotonic() - self._last_seen > SILENT_SECONDS else []  # The file system may come back.

    def read(self, name: str) -> Any:
        return json.loads((self.path / name).read_bytes())

    def introduce(self, node: int, hosts: Sequence[str]) -> None:
        self.post(f"{_HOSTS}{node}", hosts)

    def introductions(self) -> list[str]:
        return sorted(name for name in self.names() if name.startswith(_HOSTS))

    def hosts(self) -> list[str]:
        """Return the addresses and names of the nodes that have introduced themselves."""
        return [host for name in self.introductions() for host in self.read(name)]

    def report(self, node: int, outcome: Outcome) -> None:
        self.post(f"{_OUTCOME}{node}", asdict(outcome))

    def outcomes(self) -> list[Outcome]:
        """Return the nodes' outcomes, likeliest root cause first: ranks that lose a peer raise, and so exit with 1."""
        found = []
        for name in self.names():
            if name.startswith(_OUTCOME):
                with contextlib.suppress(OSError):
                    found.append(Outcome(**self.read(name)))
        return sorted(found, key=lambda outcome: (outcome.status == 0, outcome.status == 1, outcome.time))
