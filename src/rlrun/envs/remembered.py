"""What a plan learnt from large data files, kept in the user's cache until they change."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlrun.runtime.files import cache_folder, write_atomically

WORTH_BYTES = 1 << 20
SETTLED_SECONDS = 2
"""Some file systems keep times so coarsely that a younger file could change again unseen."""


def remembered(files: Sequence[Path], question: object, work_out: Callable[[], Any]) -> Any:
    """Return `work_out()`, which is JSON and depends only on the files and on `question`."""
    try:
        statuses = [file.stat() for file in files]
    except OSError:  # Reading them says what is wrong.
        return work_out()
    if sum(status.st_size for status in statuses) < WORTH_BYTES:
        return work_out()
    is_settled = time.time() - max(status.st_ctime for status in statuses) >= SETTLED_SECONDS
    statuses += [file.stat() for file in sorted(Path(__file__).parent.glob("*.py"))]  # An upgrade may read otherwise.
    stamps = [[status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns] for status in statuses]
    name = hashlib.sha256(json.dumps([list(map(str, files)), question]).encode()).hexdigest()[:32]
    path = cache_folder() / "scans" / f"{name}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if (saved := json.loads(path.read_bytes()))["stamps"] == stamps:
            return saved["answer"]
    answer = work_out()
    if is_settled:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps({"stamps": stamps, "answer": answer}), 0o600)  # It quotes a row.
    return answer
