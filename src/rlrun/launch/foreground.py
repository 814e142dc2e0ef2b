"""Runs jobs as child processes of this one, and waits for them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlrun.launch.local import Machine, Share
from rlrun.launch.status import Progress, Watcher, states
from rlrun.probe.hub import absolute_caches
from rlrun.runtime.launch_spec import SCRIPT_FILE
from rlrun.runtime.state import read_submission
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze
from rlrun.store.submissions import queueing

POLL_SECONDS = 0.1
SECONDS_BETWEEN_TRIES = 1.0
SECONDS_BETWEEN_QUERIES = 10.0


def train_here(launched: Sequence[Progress], watcher: Watcher, *, fresh: bool) -> None:
    """Freeze all the jobs, then run them. One's failure does not stop the others."""
    with _interruption() as interrupted, queueing([progress.job.directory for progress in launched]) as queue:
        children = [_Child(progress, watcher, fresh, queue) for progress in launched]
        for child in children:
            if not interrupted.is_set():
                child.freeze()
        _run_all([child for child in children if child.progress.state == "pending"], interrupted)
        for child in children:
            child.withdraw()
            child.progress.is_interrupted = interrupted.is_set() and child.progress.state != "done"


def _run_all(waiting: list[_Child], interrupted: threading.Event) -> None:
    machine = Machine([child.job.run for child in waiting])
    running: list[_Child] = []
    try:
        while (waiting or running) and not interrupted.is_set():
            for child in waiting:
                if len(running) >= (child.job.run.launcher.max_parallel or len(running) + 1):
                    break
                if not child.is_due():
                    continue
                if (share := machine.claim(child.job.run)) is None:
                    if not running:
                        child.say("another `train` has the GPUs; waiting")
                    break
                if child.start(share):
                    running.append(child)
            waiting = [child for child in waiting if child.progress.state == "pending"]
            time.sleep(POLL_SECONDS)
            running = [child for child in running if child.poll()]
    finally:
        for child in running:
            child.process.terminate()
        for child in running:
            child.process.wait()
    for child in running:
        child.poll()


@contextlib.contextmanager
def _interruption() -> Iterator[threading.Event]:
    # Signals only set a flag, so that a second Ctrl-C cannot cut the clean-up short.
    interrupted = threading.Event()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, lambda *_: interrupted.set()) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Child:
    """One job, from its folder being frozen to its supervisor's exit."""

    process: subprocess.Popen[bytes]
    _share: Share

    def __init__(self, progress: Progress, watcher: Watcher, fresh: bool, queue: str) -> None:
        self.job, self.progress = progress.job, progress
        self._folder, self._watcher, self._fresh = RunFolder(progress.job.directory), watcher, fresh
        self._started = self._next_try = 0.0
        self._is_frozen, self._queue = False, queue

    def freeze(self) -> bool:
        """Freeze the job. Return False while a cluster job or another process has it, or if it needs no training."""
        if read_submission(self.job.directory) and states([self._folder])[0].is_live:
            self._next_try = time.monotonic() + SECONDS_BETWEEN_QUERIES
            self.say("a cluster job has it; waiting")
            return False
        outcome = freeze(self.job, fresh=self._fresh, queue=self._queue)
        if outcome == "busy":
            self._next_try = time.monotonic() + SECONDS_BETWEEN_TRIES
            self.say("another process is training it; waiting")
            return False
        self._is_frozen, self._fresh, self.progress.remark = True, False, None
        if outcome == "finished":
            self.progress.skip()
            self._watcher(self.progress)
        else:
            self.progress.start_from_checkpoint()
        return outcome == "ready"

    def withdraw(self) -> None:
        """Record that a run which was still waiting will not be started."""
        if self._is_frozen and self.progress.state == "pending":
            self.progress.state = "cancelled"
            self._folder.settle(replace(self._folder.state(), state="cancelled", reason=None), None)

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_try

    def say(self, remark: str) -> None:
        if self.progress.remark != remark:
            self.progress.remark = remark
            self._watcher(self.progress)

    def start(self, share: Share) -> bool:
        if self._is_frozen and self._folder.is_asked_to_cancel():
            self.progress.state = "cancelled"
            self._watcher(self.progress)
        # While it waited, another `train` may have frozen the run anew.
        if self.progress.state == "cancelled" or not self.freeze():
            share.held.close()
            return False
        # In a session of its own, the supervisor survives a kill of our group, and then cleans up.
        self.process = subprocess.Popen(
            ["sh", self.job.directory / SCRIPT_FILE, f"--parent={os.getpid()}"],
            env={**os.environ, **share.variables, **absolute_caches()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        share.pin(self.process.pid)
        self._share, self.progress.state = share, "running"
        self._started = time.monotonic() - self.progress.seconds  # Those of earlier rounds.
        self._watcher(self.progress)
        return True

    def poll(self) -> bool:
        """Report what has changed, and return False once the run has ended."""
        status = self.process.poll()
        self.progress.seconds = time.monotonic() - self._started
        if self.progress.refresh():
            self._watcher(self.progress)
        if status is not None:
            self._share.held.close()
            self._conclude(status)
        return status is None

    def _conclude(self, status: int) -> None:
        progress = self.progress
        if status == 0 and (state := self._folder.state()).state == "stopped":
            progress.take(state)
        elif status == 0 and progress.step < self.job.facts.steps:
            progress.state, progress.remark = "failed", "another `train` shortened it; repeat this command to resume"
        elif status == 0:
            progress.state, progress.caveat = "done", self._folder.state().reason
        elif status in (130, -signal.SIGTERM):
            progress.state = "cancelled"
        else:
            progress.state = "failed"
            progress.remark = self._folder.state().reason or f"its supervisor ended with status {status}"
        if progress.state not in ("done", "stopped"):  # It may have died before it could say so.
            self._folder.settle(replace(self._folder.state(), state=progress.state, reason=progress.remark), None)
        self._watcher(progress)
