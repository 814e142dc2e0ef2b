"""One start of the trainer, as the supervisor sees it."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

from rlrun.runtime import inheritance, processes
from rlrun.runtime.launch_spec import SCRIPT_FILE, LaunchSpec
from rlrun.runtime.mailbox import HALT, SAVE, Mailbox, Outcome
from rlrun.runtime.state import State, log_path


class Attempt:
    def __init__(self, run_dir: Path, state: State, recipe: LaunchSpec, lock: BinaryIO, *, use_srun: bool) -> None:
        number = state.attempt
        self._board, self._use_srun, self._asked_to_save = Mailbox(run_dir, number), use_srun, False
        self._run_dir = run_dir
        self._board.open()
        command = [*recipe.container, "sh", str(run_dir / SCRIPT_FILE), "--node", f"--attempt={number}"]
        command += [f"--save-every={state.save_every}"] if state.save_every else []
        command = [*recipe.srun, *command, "--under-srun"] if use_srun else command
        log = log_path(run_dir, number)
        log.parent.mkdir(exist_ok=True)
        with log.open("ab") as output:
            # The node shares the lock, so the run has an owner for as long as anything writes to it.
            self._process = processes.start([*inheritance.preparation(run_dir), *command], output, keep=[lock.fileno()])

    def has_ended(self, within_seconds: float) -> bool:
        return processes.wait(self._process, within_seconds)

    def ask_to_save(self) -> None:
        if not self._asked_to_save:
            self._asked_to_save = True
            self._post(SAVE)

    def finish(self, spared: Collection[int]) -> Outcome:
        """End it if it is still going, and say how it went."""
        if not self.has_ended(0):
            self._post(HALT)
            if not self._use_srun:  # srun would answer with SIGKILL.
                self._process.terminate()
            self.has_ended(3 * processes.GRACE_SECONDS)
        processes.stop(self._process)
        processes.kill_descendants(spared)
        outcomes, status = self._board.outcomes(), self._process.returncode
        self._board.close()
        if outcomes and (outcomes[0].status or not status):
            return outcomes[0]
        if status and (weights := next(iter(inheritance.unconverted(self._run_dir)), None)):
            return Outcome.of(f"the converter of {weights}", status)
        if self._use_srun and 128 < status < 128 + signal.NSIG:
            status = 128 - status
        # With no status at all, a node was told to stop by someone else.
        return Outcome.of("srun" if self._use_srun else SCRIPT_FILE, status or -signal.SIGTERM)

    def _post(self, order: str) -> None:
        with contextlib.suppress(OSError):  # On a full disk, signals have to do.
            self._board.post(order)
