"""Reading a run's logs as they grow, from one attempt into the next."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator

from rlrun.runtime.state import log_path, read_state
from rlrun.store.folder import RunFolder

_CHUNK_BYTES = 1 << 20


class LogReader:
    def __init__(self, folder: RunFolder, *, every_attempt: bool) -> None:
        self._folder, self._attempt = folder, read_state(folder.path).attempt
        self._every_attempt, self._offset, self._unfinished = every_attempt, 0, b""
        if every_attempt:
            self._attempt = min(self._attempt, 1)
        self.path = log_path(folder.path, self._attempt) if every_attempt and self._attempt else folder.log()

    def last_lines(self, number: int, *, is_final: bool) -> Iterator[bytes]:
        """Without reading gigabytes for it."""
        with contextlib.suppress(OSError):
            self._offset = 0 if self._every_attempt else max(0, self.path.stat().st_size - _CHUNK_BYTES - number * 1000)
        return iter(deque(self.new_lines(is_final=is_final), maxlen=number))

    def new_lines(self, *, is_final: bool) -> Iterator[bytes]:
        """A last line without its end is held back, unless nothing more will come."""
        while True:
            # Looked for first, so that nothing can be added to this one once it has been read.
            following = log_path(self._folder.path, self._attempt + 1)
            has_ended = following.exists()
            yield from self._read(whole=has_ended or is_final)
            if not has_ended:
                break
            self._attempt, self.path, self._offset = self._attempt + 1, following, 0
            yield f"--- attempt {self._attempt} ---".encode()
        # A job that failed before its first attempt has only its own output.
        if is_final and self.path != (latest := self._folder.log()):
            self.path, self._offset = latest, 0
            yield from self._read(whole=True)

    def _read(self, *, whole: bool) -> Iterator[bytes]:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            while chunk := file.read(_CHUNK_BYTES):
                self._offset += len(chunk)
                *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
                yield from lines
        if whole and self._unfinished:
            yield self._unfinished
            self._unfinished = b""
