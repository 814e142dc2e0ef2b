"""One W&B run that holds what a run folder's `metrics.jsonl` holds.

Nothing here counts what was sent, so no kill can make the count wrong. Online, the server says which step it
wants next. Offline, each start writes a piece with the whole history, which replaces the earlier pieces: `wandb sync`
uploads a piece that does not resume from the run's first row on, so syncing one after another doubles nothing.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import wandb

from rlrun.findings import RlrunError, error
from rlrun.runtime import metrics
from rlrun.runtime.files import try_lock, write_atomically
from rlrun.runtime.metrics import Row
from rlrun.store.folder import RunFolder
from rlrun.store.sweeps import sweeps_of

WANDB_FOLDER = "wandb"
POLL_SECONDS = 1.0
_EXIT_CODES = {"done": 0, "stopped": 0, "failed": 1}
_INTERRUPTED = 255
_DEFAULT_VARIABLES = {
    "WANDB_ERROR_REPORTING": "false",
    # Both waits must fit in the minute that the supervisor allows after training ends.
    "WANDB_INIT_TIMEOUT": "20",
    "WANDB_FINISH_TIMEOUT": "25",
}
_OTHER_RUNS_VARIABLES = ("RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "SWEEP_PARAM_PATH", "LAUNCH", "SERVICE")
_NO_CAPTURE: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
"""These would describe this process and not the trainer, and may hold secrets."""


def mirror(folder: RunFolder, until_closed: int) -> None:
    """Follow the run until the file descriptor closes."""
    description = _description(folder)
    for name, value in _DEFAULT_VARIABLES.items():
        os.environ.setdefault(name, value)
    for name in _OTHER_RUNS_VARIABLES:
        os.environ.pop(f"WANDB_{name}", None)
    (folder.path / WANDB_FOLDER).mkdir(exist_ok=True)
    lock = try_lock(folder.path / WANDB_FOLDER / "lock")
    if lock is None:
        raise RlrunError(error("already-tracked", f"Another process is sending {folder.path} to W&B."))
    with lock:
        description["id"] = _stable_id(folder)
        run = _start(description)
        if run.disabled:
            return
        is_offline = run.offline
        sent = _send(run, follow(folder.path, run.step, until_closed), folder)
        # Unlike the server, a file can take back the steps that were trained again with another result.
        if is_offline:
            rows = list(rising_rows(folder.path))
            if rows != sent:
                _send(_start_offline(description), rows, folder)


def follow(run_dir: Path, first_step: int, until_closed: int) -> Iterator[Row]:
    """Yield each step once, in rising order, though a restarted trainer drops some and writes them again."""
    seen, is_last_poll = None, False
    while True:
        version = metrics.version(run_dir)
        if version != seen or is_last_poll:
            seen = version
            for row in rising_rows(run_dir, first_step):
                first_step = int(row["step"]) + 1
                yield row
        if is_last_poll:
            return
        is_last_poll = _has_closed(until_closed)


def rising_rows(run_dir: Path, first_step: int = 0) -> Iterator[Row]:
    for row in metrics.read_rows(run_dir):
        if row["step"] >= first_step:
            first_step = int(row["step"]) + 1
            yield row


def _description(folder: RunFolder) -> dict[str, Any]:
    record = folder.read()
    # A run that is resumed by itself stays in the sweep that began it.
    sweeps = [record.saved.get("sweep"), *(sweep.id for sweep in sweeps_of(folder.path))]
    settings = record.run.wandb
    return {
        "project": settings.project,
        "entity": settings.entity,
        "mode": settings.mode,
        "tags": settings.tags or None,
        "name": record.name,
        "group": next(filter(None, sweeps), None),
        "config": {"id": record.id, **record.run.model_dump()},
        "dir": folder.path,
    }


def _stable_id(folder: RunFolder) -> str:
    """Return the folder's W&B id, creating it once: a run that starts over under the same id is a new one to W&B."""
    file = folder.path / WANDB_FOLDER / "id"
    with contextlib.suppress(FileNotFoundError):
        if saved := file.read_text().strip():
            return saved
    new = f"{folder.read().id}-{secrets.token_hex(3)}"
    write_atomically(file, f"{new}\n")
    return new


def _start(description: dict[str, Any]) -> wandb.Run:
    mode = description["mode"] or wandb.setup().settings.mode
    if mode not in ("offline", "dryrun"):
        try:
            return wandb.init(**description, resume="allow", settings=wandb.Settings(**_NO_CAPTURE))
        except Exception as problem:  # Whatever the cause, the metrics are worth keeping.
            print(f"W&B cannot be used online, so this run is kept for `wandb sync`: {problem}", file=sys.stderr)
    return _start_offline(description)


def _start_offline(description: dict[str, Any]) -> wandb.Run:
    description = description | {"mode": "offline"}
    return wandb.init(**description, settings=wandb.Settings(**_NO_CAPTURE))


def _send(run: wandb.Run, rows: Iterable[Row], folder: RunFolder) -> list[Row]:
    piece, sent = Path(run.settings.sync_dir), []
    for row in rows:
        run.log({name: value for name, value in row.items() if name != "step"}, step=int(row["step"]), commit=True)
        sent.append(row)
    run.summary["rlrun_state"] = state = folder.state().state
    run.finish(_EXIT_CODES.get(state, _INTERRUPTED))
    for earlier in piece.parent.glob(f"offline-run-*-{run.id}*"):
        if earlier != piece:
            shutil.rmtree(earlier, ignore_errors=True)
    return sent


def _has_closed(descriptor: int) -> bool:
    return bool(select.select([descriptor], [], [], POLL_SECONDS)[0]) and not os.read(descriptor, 4096)
