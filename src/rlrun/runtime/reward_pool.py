"""Child processes for a reward function, so that a hang or a crash costs one sample and not the trainer."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import json
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

Reply = dict[str, Any]

_SCRIPT = Path(__file__).with_name("reward_worker.py")
_GRACE_SECONDS = 5.0
"""A worker ends itself at its time limit. After this much more, it is killed."""
_WAIT_SECONDS = 0.1
"""How long a call waits for a free worker before another is started."""
_TERMINATED = (-signal.SIGTERM, 128 + signal.SIGTERM)
"""SLURM sends this to every process of a job that it preempts, while the trainer still has a step to finish."""


class RewardNotLoadedError(RuntimeError):
    """The reward function could not be loaded in a worker."""

    def __init__(self, message: str, lacks_module: bool = False) -> None:
        super().__init__(message)
        self.lacks_module = lacks_module


class _EndedWhileLoadingError(RewardNotLoadedError):
    """The worker was terminated from outside while it loaded the reward."""


class Function(NamedTuple):
    """Where a reward function is defined."""

    file: Path
    name: str
    package: str
    """The name under which the file's folder is imported, or empty."""


class Worker:
    """One child process that calls the reward. It has its own session, so it misses the trainer's save signal."""

    def __init__(self, python: str, function: Function, timeout: float, *, load_timeout: float, **options: Any) -> None:
        """Start the process, passing `options` to Popen, and wait until it has loaded the reward."""
        self._timeout, self._numbers, self._lock = timeout, itertools.count(1), threading.Lock()
        self._pending: dict[int, concurrent.futures.Future[Reply | None]] = {0: concurrent.futures.Future()}
        self.is_alive = True
        self._process = subprocess.Popen(
            [python, str(_SCRIPT), *map(str, function), str(timeout)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=function.file.parent,
            start_new_session=True,
            **options,
        )
        threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True).start()
        greeting = self._await(0, load_timeout)
        if "failure" in greeting:
            self.close()
            message = greeting.get("message") or f"took over {load_timeout:g} s"
            kind = _EndedWhileLoadingError if greeting.get("was_terminated") else RewardNotLoadedError
            raise kind(f"Loading {function.file.name}:{function.name} {message}", bool(greeting.get("lacks_module")))
        self.is_async: bool = greeting["is_async"]

    def call(self, response: str, problem: str) -> Reply:
        with self._lock, contextlib.suppress(OSError, ValueError):
            number = next(self._numbers)
            self._pending[number] = concurrent.futures.Future()
            assert self._process.stdin is not None
            self._process.stdin.write(json.dumps([number, response, problem]).encode() + b"\n")
            self._process.stdin.flush()
        return self._await(number, self._timeout)

    def close(self) -> None:
        """Kill the worker, and whatever the reward started."""
        self.is_alive = False
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with contextlib.suppress(OSError):
            assert self._process.stdin is not None
            self._process.stdin.close()

    def _await(self, number: int, timeout: float) -> Reply:
        started, reply = time.monotonic(), None
        try:
            with contextlib.suppress(concurrent.futures.TimeoutError):
                reply = self._pending[number].result(timeout + _GRACE_SECONDS if self.is_alive else 0)
        finally:
            del self._pending[number]
            if reply is None:
                self.close()
        if reply is not None:
            return reply
        # The worker's clock may have started a moment before this one.
        if time.monotonic() - started > 0.9 * timeout:
            return {"failure": "timed_out", "is_lost": True}
        status = self._process.returncode
        message = f"ended its process with status {status}"
        return {"failure": "raised", "message": message, "is_lost": True, "was_terminated": status in _TERMINATED}

    def _listen(self, replies: IO[bytes]) -> None:
        with replies:
            for line in replies:
                # An interpreter's wrapper script may print a banner first.
                with contextlib.suppress(ValueError, KeyError, AttributeError):
                    reply = json.loads(line)
                    self._pending[reply.get("number", 0)].set_result(reply)
        self.is_alive = False
        for future in list(self._pending.values()):
            if not future.done():
                future.set_result(None)


class Pool:
    """A reward's workers: one for each call under way, up to a limit, or a single shared one if it is async."""

    def __init__(self, start: Callable[[], Worker], limit: int) -> None:
        self._start, self._limit = start, limit
        self._starting = threading.Lock()
        self._workers: list[Worker] = []
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._shared: Worker | None = None

    def call(self, response: str, problem: str) -> Reply:
        """Call the reward, again if its worker was terminated from outside, as all of them may be at once."""
        for _ in range(self._limit):
            with contextlib.suppress(_EndedWhileLoadingError):
                reply = self._call_once(response, problem)
                if not reply.get("was_terminated"):
                    return reply
        return self._call_once(response, problem)

    def close(self) -> None:
        for worker in filter(None, [*self._workers, self._shared]):
            worker.close()

    def _call_once(self, response: str, problem: str) -> Reply:
        # Any of its calls may have brought a shared worker down, so each is then tried alone.
        if shared := self._shared_worker():
            reply = shared.call(response, problem)
            if not reply.get("is_lost"):
                return reply
        worker = self._take()
        reply = worker.call(response, problem)
        self._idle.put(worker)
        return reply

    def _shared_worker(self) -> Worker | None:
        if self._workers and self._shared is None:
            return None
        with self._starting:
            if not (self._shared.is_alive if self._shared else self._workers):
                worker = self._start()
                if worker.is_async:
                    self._shared = worker
                else:
                    self._workers.append(worker)
                    self._idle.put(worker)
            return self._shared

    def _take(self) -> Worker:
        while True:
            with contextlib.suppress(queue.Empty):
                worker = self._idle.get(timeout=_WAIT_SECONDS)
                if worker.is_alive:
                    return worker
                worker.close()
            if self._starting.acquire(blocking=False):
                try:
                    self._workers = [worker for worker in self._workers if worker.is_alive]
                    if len(self._workers) < self._limit:
                        self._workers.append(self._start())
                        return self._workers[-1]
                finally:
                    self._starting.release()
