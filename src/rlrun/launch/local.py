"""Runs jobs as child processes of this one, and waits for them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence

from rlrun.config.schema import Run
from rlrun.launch.base import Launcher, Progress, Watcher
from rlrun.probe import machine
from rlrun.probe.needs import LocalHardware, Need
from rlrun.runtime import metrics
from rlrun.store.folder import SCRIPT_FILE, RunFolder
from rlrun.store.freeze import freeze
from rlrun.store.job import Job

POLL_SECONDS = 0.1
GIB_PER_CPU_RUN = 4
_CACHES = ("HF_HOME", "HF_HUB_CACHE")


class LocalLauncher(Launcher):
    def needs(self, run: Run) -> Iterator[Need]:
        yield LocalHardware(run.hardware.nodes, run.hardware.gpus_per_node, run.hardware.device)

    def launch(self, jobs: Sequence[Job], watcher: Watcher, *, fresh: bool) -> list[Progress]:
        children = [_Child(job, watcher, fresh) for job in jobs]
        with _interruption() as interrupted:
            for child in children:
                if not interrupted.is_set():
                    child.freeze()
            _run_all([child for child in children if child.progress.state == "pending"], interrupted)
        return [child.progress for child in children]


def _run_all(waiting: list[_Child], interrupted: threading.Event) -> None:
    slots = _slots([child.job for child in waiting])
    # A second thread speeds one run up by a quarter; a second run doubles the work done.
    threads = max(1, machine.cores() // slots) if slots > 1 else None
    running: list[_Child] = []
    try:
        while (waiting or running) and not interrupted.is_set():
            for child in list(waiting):
                if len(running) == slots:
                    break
                if child.freeze() and child.progress.state == "pending":
                    running.append(child)
                    child.start(threads)
                if child.progress.state != "pending":
                    waiting.remove(child)
            time.sleep(POLL_SECONDS)
            running = [child for child in running if child.poll()]
    finally:
        for child in running:
            child.ask_to_stop()
        for child in running:
            child.wait()
    for child in running:
        child.poll()


def _slots(jobs: Sequence[Job]) -> int:
    """How many runs go at once. Runs on GPUs would all take the first ones, so they go in turn."""
    if not jobs or any(job.run.hardware.gpus for job in jobs):
        return 1
    room = max(1, min(machine.cores(), int(machine.memory_gib() // GIB_PER_CPU_RUN)))
    return min(len(jobs), *(job.run.launcher.max_parallel or room for job in jobs))


@contextlib.contextmanager
def _interruption() -> Iterator[threading.Event]:
    """Signals only set a flag, so that a second Ctrl-C cannot cut the clean-up short."""
    interrupted = threading.Event()
    numbers = [signal.SIGINT, signal.SIGTERM]
    numbers += [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    previous = {number: signal.signal(number, lambda *_: interrupted.set()) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Child:
    """One job, from its folder being frozen to its supervisor's exit."""

    _process: subprocess.Popen[bytes]

    def __init__(self, job: Job, watcher: Watcher, fresh: bool) -> None:
        self.job, self.progress = job, Progress(job)
        self._folder, self._watcher, self._fresh = RunFolder(job.directory), watcher, fresh
        self._started = 0.0
        self._metrics_seen: tuple[int, int] | None = None

    def freeze(self) -> bool:
        """False while another process owns the run.

        It is called again just before the start: another `train` may have frozen the run anew while it waited.
        """
        progress, outcome = self.progress, freeze(self.job, fresh=self._fresh)
        if outcome == "busy":
            if progress.remark is None:
                progress.remark = "another process is training it; waiting"
                self._watcher(progress)
            return False
        self._fresh, progress.remark = False, None
        saved = self.job.command.marker.saved_step(self.job.directory)
        progress.first_step = progress.step = min(saved, self.job.facts.steps or saved)
        progress.rows = [row for row in self._folder.rows() if saved and row["step"] <= progress.step]
        if outcome == "finished":
            progress.state = "done"
            progress.remark = "already trained" + (f", up to step {saved}" if saved > progress.step else "")
            self._watcher(progress)
        return True

    def start(self, threads: int | None) -> None:
        variables = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        # The trainer starts in another folder.
        caches = {
            name: os.path.abspath(os.path.expanduser(os.environ[name])) for name in _CACHES if os.environ.get(name)
        }
        # In a session of its own, the supervisor survives a kill of our group, and then cleans up.
        self._process = subprocess.Popen(
            ["sh", self.job.directory / SCRIPT_FILE, f"--parent={os.getpid()}"],
            env={"PYTHONUNBUFFERED": "1", **variables, **os.environ, **caches},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._started, self._metrics_seen = time.monotonic(), self._metrics_version()
        self.progress.state = "running"
        self._watcher(self.progress)

    def poll(self) -> bool:
        """Report what has changed. False once the run has ended."""
        progress, status = self.progress, self._process.poll()
        before = progress.step, len(progress.rows)
        # Until the trainer first writes, the file holds an earlier attempt's unsaved steps.
        if (version := self._metrics_version()) != self._metrics_seen:
            self._metrics_seen, progress.rows = version, self._folder.rows()
        saved = self.job.command.marker.saved_step(self.job.directory)
        progress.step = int(progress.rows[-1]["step"]) if progress.rows else saved
        progress.seconds = time.monotonic() - self._started
        if before != (progress.step, len(progress.rows)):
            self._watcher(progress)
        if status is not None:
            self._conclude(status)
        return status is None

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def wait(self) -> None:
        self._process.wait()

    def _conclude(self, status: int) -> None:
        progress = self.progress
        if status == 0 and progress.step < self.job.facts.steps:
            progress.state, progress.remark = "failed", "another `train` shortened it; repeat this command to go on"
        elif status == 0:
            progress.state = "done"
        elif status in (130, -signal.SIGTERM):
            progress.state = "cancelled"
        else:
            progress.state = "failed"
            progress.remark = self._folder.state().reason or f"its supervisor ended with status {status}"
        self._watcher(progress)

    def _metrics_version(self) -> tuple[int, int] | None:
        try:
            file = (self.job.directory / metrics.METRICS_FILE).stat()
        except OSError:
            return None
        return file.st_ino, file.st_size
