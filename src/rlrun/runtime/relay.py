"""Carries a process's output to the log, without its secrets."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable
from typing import BinaryIO

from rlrun.runtime.secrets import Redactor

_TAIL_BYTES = 65_536
_DRAIN_SECONDS = 5.0


class Relay:
    def __init__(self, log: BinaryIO, secrets: Iterable[str]) -> None:
        self._log, self._redactor = log, Redactor(secrets)
        self._source, self.inlet = os.pipe()
        self.tail = b""
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Once the writers are dead."""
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
