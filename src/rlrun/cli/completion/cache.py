"""A cache on disk for results that need slow imports. An entry lasts until a file that it came from changes."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import rlrun
from rlrun.runtime.files import write_atomically


def cached(name: str, question: list[str], compute: Callable[[], tuple[Any, Iterable[Path]]]) -> Any:
    """Return the cached answer, or call `compute`, which returns JSON data and the paths that it depends on."""
    file = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlrun", "completion", f"{name}.json").expanduser()
    question = [sys.executable, rlrun.__file__, *question]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        saved = json.loads(file.read_bytes())
        if saved["question"] == question and all(_stamp(path) == stamp for path, stamp in saved["stamps"]):
            return saved["answer"]
    answer, inputs = compute()
    # A new package on the path may be a backend.
    paths = [*map(str, inputs), *_own_sources(), *sys.path]
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        stamps = [(path, _stamp(path)) for path in paths]
        write_atomically(file, json.dumps({"question": question, "stamps": stamps, "answer": answer}))
    return answer


def _own_sources() -> list[str]:
    return [module.__file__ for name, module in sys.modules.items() if name.startswith("rlrun") and module.__file__]


def _stamp(path: str) -> list[str] | int | None:
    try:
        return sorted(os.listdir(path)) if os.path.isdir(path) else os.stat(path).st_mtime_ns
    except OSError:
        return None
