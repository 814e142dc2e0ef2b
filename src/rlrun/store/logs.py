"""Reading a run's logs as they grow, from one attempt into the next."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from rlrun.runtime.files import Tail
from rlrun.runtime.state import log_path, read_state
from rlrun.store.folder import RunFolder

_END_BYTES = 1 << 20


class LogReader:
    def __init__(self, folder: RunFolder, *, every_attempt: bool) -> None:
        self._folder, self._attempt, self._every_attempt = folder, read_state(folder.path).attempt, every_attempt
        if every_attempt:
            self._attempt = min(self._attempt, 1)
        self._tail = Tail(log_path(folder.path, self._attempt) if every_attempt and self._attempt else folder.log())

    @property
    def path(self) -> Path:
        return self._tail.path

    def last_lines(self, number: int, *, is_final: bool) -> Iterator[bytes]:
        """Without reading gigabytes for it."""
        if not self._every_attempt:
            with contextlib.suppress(OSError):
                self._tail = Tail(self.path, max(0, self.path.stat().st_size - _END_BYTES - number * 1000))
        return iter(deque(self.new_lines(is_final=is_final), maxlen=number))

    def new_lines(self, *, is_final: bool) -> Iterator[bytes]:
        """A last line without its end is held back, unless nothing more will come."""
        while True:
            # Looked for first, so that nothing can be added to this one once it has been read.
            following = log_path(self._folder.path, self._attempt + 1)
            has_ended = following.exists()
            yield from self._tail.new_lines(has_ended=has_ended or is_final)
            if not has_ended:
                break
            self._attempt, self._tail = self._attempt + 1, Tail(following)
            yield f"--- attempt {self._attempt} ---".encode()
        # A job that failed before its first attempt has only its own output.
        if is_final and self.path != (latest := self._folder.log()):
            self._tail = Tail(latest)
            yield from self._tail.new_lines(has_ended=True)
