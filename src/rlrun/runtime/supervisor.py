"""Runs a trainer until the run has reached its end, and keeps the run's state true."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from rlrun.runtime import processes
from rlrun.runtime.files import try_lock
from rlrun.runtime.state import LOCK_FILE, SaveMarker, State, log_path, read_state, write_state

POLL_SECONDS = 0.1
EXIT_STATUS = {"done": 0, "failed": 1, "cancelled": 130}


@dataclass
class Supervisor:
    run_dir: Path
    command: Sequence[str]
    steps: int
    """0 if only the trainer knows the length; its clean exit is then the end."""
    marker: SaveMarker
    parent: int | None = None
    """The process whose death cancels the run."""
    signalled: bool = False

    def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup a hang-up is ignored, and has to stay so.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)
        while (lock := try_lock(self.run_dir / LOCK_FILE)) is None:
            if self._is_cancelled():
                return EXIT_STATUS["cancelled"]
            time.sleep(POLL_SECONDS)
        with lock:
            state = self._train_to_the_end(lock)
            write_state(self.run_dir, state)
        return EXIT_STATUS[state.state]

    def _train_to_the_end(self, lock: BinaryIO) -> State:
        attempt = read_state(self.run_dir).attempt
        while (before := self.marker.saved_step(self.run_dir)) < self.steps or not self.steps:
            if self._is_cancelled():
                return State("cancelled", attempt)
            attempt += 1
            write_state(self.run_dir, State("running", attempt))
            try:
                status = self._attempt(log_path(self.run_dir, attempt), lock)
            except OSError as problem:
                return State("failed", attempt, f"the trainer could not be started: {problem}")
            if self._is_cancelled():
                continue
            if status != 0:
                return State("failed", attempt, _describe(status))
            if not self.steps:
                break
            if self.marker.saved_step(self.run_dir) <= before:
                reason = f"the trainer exited at step {before} of {self.steps} without saving a checkpoint"
                return State("failed", attempt, reason)
        return State("done", attempt)

    def _attempt(self, log: Path, lock: BinaryIO) -> int:
        log.parent.mkdir(exist_ok=True)
        if self.parent is None:
            print(f"Logging to {log}", file=sys.stderr)
        with log.open("ab") as file:
            trainer = processes.start(self.command, file, lock)
        try:
            while trainer.returncode is None and not self._is_cancelled():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    trainer.wait(POLL_SECONDS)
        finally:
            processes.stop(trainer)
        return trainer.returncode

    def _on_signal(self, *_: object) -> None:
        self.signalled = True

    def _is_cancelled(self) -> bool:
        return self.signalled or self.parent not in (None, os.getppid())


def _describe(status: int) -> str:
    if status == -signal.SIGKILL:
        return "the trainer was killed (SIGKILL), by hand or for lack of memory"
    if status < 0:
        return f"the trainer was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"the trainer exited with status {status}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run-dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True, help="the run's length in rollouts")
    parser.add_argument("--marker", required=True, help="the file that numbers the newest checkpoint")
    parser.add_argument("--marker-units", type=int, default=1, help="that number's growth in a rollout")
    parser.add_argument("--marker-offset", type=int, default=0, help="what to add to that number")
    parser.add_argument("--parent", type=int, help="cancel the run if this process dies")
    # argparse would read a `--` inside the trainer's own arguments.
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    own, command = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    if not command:
        parser.error("give the trainer's command after --")
    marker = SaveMarker(own.marker, own.marker_units, own.marker_offset)
    sys.exit(Supervisor(own.run_dir, command, own.steps, marker, own.parent).run())
