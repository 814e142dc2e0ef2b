"""Atomic writes, reads of growing files, and the lock that gives a run one owner."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO


def write_atomically(path: Path, content: str | bytes | Iterable[bytes], mode: int = 0o666) -> None:
    """Write a file so that readers see the old content or the new, never a part of either."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines([data] if isinstance(data, bytes) else data)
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
    """Return a file's last `size` bytes, or nothing if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read()
    except OSError:
        return b""


class Tail:
    """A reader that returns each line of a growing file once."""

    def __init__(self, path: Path, position: int = 0) -> None:
        self.path, self._position = path, position

    def new_lines(self, *, has_ended: bool = False) -> Iterator[bytes]:
        """Yield the lines added since the last call. An unfinished one is held back: it may end within a number."""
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
    """Create a folder with its parent's mode, so that a team can share it whatever the first user's umask."""
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            folder.chmod(folder.parent.stat().st_mode)


def permissions_for_copy(source: Path, folder: Path) -> int:
    """Return the widest mode for a copy in `folder`. What the source grants its group, no other group gets."""
    status, home = source.stat(), folder.stat()
    group = home.st_gid if home.st_mode & stat.S_ISGID else os.getegid()
    others = status.st_mode & 0o007
    return status.st_mode & (0o777 if status.st_gid == group else 0o707 | others << 3)


def copy_file(source: Path, target: Path) -> None:
    """Copy to a new file, whose mode is no wider than the source's, or than the umask allows."""
    mode = permissions_for_copy(source, target.parent) | stat.S_IRUSR
    with source.open("rb") as old, open(target, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as new:
        shutil.copyfileobj(old, new)


def follow_umask(folder: Path) -> None:
    """Give safetensors files, which are written owner-only, their folder's mode: it shows what the umask allows."""
    for path in folder.rglob("*.safetensors"):
        with contextlib.suppress(OSError):
            path.chmod(path.parent.stat().st_mode & 0o666)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlrun").expanduser().absolute()


def stamp(path: str | Path) -> str | None:
    """Return a value that changes when the file does, or None if the file is not on this machine."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_size}:{status.st_mtime_ns}"
