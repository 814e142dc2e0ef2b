"""Writes that a kill cannot tear, reads of growing files, and the lock that gives a run one owner."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Readers see the old content or the new, never a part of either."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def try_lock(path: Path, *, shared: bool = False) -> BinaryIO | None:
    """Lock `path` until the returned file is closed or its holders die. None if another process has it."""
    file = path.open("rb" if shared else "ab")
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as problem:
        # Some cluster file systems are mounted without locks; a run must still start there.
        if problem.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            file.close()
            if isinstance(problem, BlockingIOError):
                return None
            raise
    return file


def is_locked(path: Path) -> bool:
    try:
        lock = try_lock(path, shared=True)
    except OSError:
        return False
    if lock is not None:
        lock.close()
    return lock is None


def read_end(path: Path, size: int) -> bytes:
    """Empty if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read()
    except OSError:
        return b""


class Tail:
    """The lines of a growing file, each once."""

    def __init__(self, path: Path, position: int = 0) -> None:
        self.path, self._position = path, position

    def new_lines(self, *, has_ended: bool = False) -> Iterator[bytes]:
        """A line without its end is held back: it is still being written, or was torn in the middle of a number."""
        try:
            file = self.path.open("rb")  # Opened anew each time, or NFS would not show another node's writes.
        except FileNotFoundError:
            return
        with file:
            file.seek(self._position)
            for line in file:
                if not (line.endswith(b"\n") or has_ended):
                    return
                self._position += len(line)
                yield line.rstrip(b"\r\n")


def make_shared_folder(folder: Path) -> None:
    """Whoever may write to a team's root may write here too, whatever the first user's umask."""
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            folder.chmod(folder.parent.stat().st_mode)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlrun").expanduser().absolute()


def stamp(path: str | Path) -> str | None:
    """It changes when the file does. None if the file is not on this machine."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_size}:{status.st_mtime_ns}"
