"""`code.jsonl`: which code each attempt ran, so that no run resumes with other code unless the user allows it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

from rlrun.runtime.files import write_atomically

CODE_FILE = "code.jsonl"
ALLOWED_FILE = "allowed_code.json"
"""The code that the user has agreed to resume with, until an attempt has recorded it."""
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Code:
    """The state of a git checkout."""

    commit: str
    diff: str | None
    """A hash of the uncommitted changes, if there are any."""

    def __str__(self) -> str:
        return f"commit {self.commit[:10]}" + (f" with the uncommitted changes {self.diff[:10]}" if self.diff else "")


def code_in(checkout: str | None) -> Code | None:
    """Return the state of a checkout, or None where git cannot tell."""
    if checkout is None:
        return None
    try:
        return _code_in(Path(checkout).resolve())
    except (OSError, subprocess.SubprocessError):
        return None


def replaced_code(run_dir: Path, present: Code | None) -> Code | None:
    """Return the code that the run last trained with, unless that is the present one."""
    recorded = _codes(run_dir / CODE_FILE) if present else []
    return recorded[-1] if recorded and recorded[-1] != present else None


def is_allowed(run_dir: Path, code: Code | None) -> bool:
    return code in _codes(run_dir / ALLOWED_FILE)


def allow(run_dir: Path, code: Code) -> None:
    write_atomically(run_dir / ALLOWED_FILE, json.dumps(asdict(code)) + "\n")


def admit(run_dir: Path, attempt: int, checkout: str | None, *, has_trained: bool) -> str | None:
    """Record the code of an attempt that is about to start, or say why it must not."""
    if checkout is None:
        return None
    present = code_in(checkout)
    before = replaced_code(run_dir, present) if has_trained else None
    if before and not is_allowed(run_dir, present):
        return (
            f"{checkout} has changed from {before} to {present}. Use `rlrun resume --allow-changed-code` "
            "to resume with the new code, or `train --fresh` to start over"
        )
    _record(run_dir, attempt, checkout, present)
    return None


def _record(run_dir: Path, attempt: int, checkout: str, code: Code | None) -> None:
    file = run_dir / CODE_FILE
    line = {"attempt": attempt, "checkout": checkout, **(asdict(code) if code else {"commit": None, "diff": None})}
    lines = [*(file.read_bytes().splitlines() if file.exists() else ()), json.dumps(line).encode(), b""]
    write_atomically(file, b"\n".join(lines))
    if is_allowed(run_dir, code):
        (run_dir / ALLOWED_FILE).unlink(missing_ok=True)


def _codes(file: Path) -> list[Code]:
    codes = []
    with contextlib.suppress(OSError):
        for line in file.read_bytes().splitlines():
            with contextlib.suppress(ValueError, LookupError, TypeError):
                saved = json.loads(line)
                if isinstance(saved["commit"], str) and isinstance(saved["diff"], str | None):
                    codes.append(Code(saved["commit"], saved["diff"]))
    return codes


def _code_in(checkout: Path) -> Code | None:
    # Contents are hashed, and not git's diff, whose text depends on each machine's git and its settings.
    top = next((folder for folder in (checkout, *checkout.parents) if (folder / ".git").exists()), None)
    if top is None:
        return None
    # In a larger repository, only the commits that touch this folder count.
    commit = _git(checkout, "rev-list", "-1", "HEAD", "--", *([] if top == checkout else ["."])).strip()
    if not commit:
        return None
    entries = _git(checkout, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--", ".")
    names = {entry[3:] for entry in entries.split("\0") if entry and _is_code(entry, top)}
    changes = [f"{name}\0{_contents(top / name)}\0" for name in sorted(names)]
    return Code(commit, hashlib.sha256(os.fsencode("".join(changes))).hexdigest() if changes else None)


def _is_code(entry: str, top: Path) -> bool:
    # Trainers write into their checkout, so of untracked files only Python ones outside run folders count.
    if not entry.startswith("??"):
        return True
    path = Path(entry[3:])
    return path.suffix == ".py" and not any((top / folder / "run.json").exists() for folder in path.parents[:-1])


def _contents(path: Path) -> str:
    if path.is_symlink():
        return os.readlink(path)
    if path.is_dir():  # A submodule.
        return repr(_code_in(path))
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "deleted"


def _git(folder: Path, *arguments: str) -> str:
    variables = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    command = ["git", "--no-optional-locks", *arguments]
    ran = subprocess.run(command, cwd=folder, env=variables, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS)
    return os.fsdecode(ran.stdout)
