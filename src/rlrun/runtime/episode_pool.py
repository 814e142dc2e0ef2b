"""The trainer's side of an env's processes: see `episode_worker.py`."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .episode_worker import GRACE_SECONDS
from .reward_pool import Reply, RewardNotLoadedError
from .secrets import Redactor, secret_values
from .tool_schema import Schema

_LOAD_SECONDS = 600.0
_SPARE_SECONDS = 60.0
"""A worker keeps its own deadline. This is for one that cannot, and allows for a busy machine."""
_START = (
    # The folder has modules named as the standard library's, so it must not be on the path.
    "import sys; sys.path[:] = filter(None, sys.path); own = sys.modules['_rlrun'] = type(sys)('_rlrun'); "
    "own.__path__ = [sys.argv.pop()]; sys.dont_write_bytecode = True; from _rlrun.episode_worker import main; main()"
)


@dataclass(frozen=True)
class Agent:
    """Where an interaction, or a set of tools, is defined."""

    file: str
    """Relative to the env's folder."""
    package: str = ""
    interaction: str = ""
    """The name of a class in `file`."""
    tools: Sequence[Sequence[str]] = ()
    """The file, relative to `file`'s folder, and the name of each function or class."""
    url: str = ""
    """That of an OpenEnv server, for the interaction's constructor."""


class EnvFailedError(Exception):
    """An episode's env raised, hung or died."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Worker:
    """One process, which serves one episode at a time. It belongs to no event loop."""

    def __init__(self, own: socket.socket, timeout: float, redactor: Redactor) -> None:
        own.setblocking(False)
        self._socket, self._timeout, self._redactor, self._spent = own, timeout, redactor, 0.0
        self.is_ready = True
        """Whether it has answered every request, and none with a failure."""

    async def request(self, method: str, *arguments: Any) -> Reply:
        started, self.is_ready = time.monotonic(), False
        line = b""
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            request = json.dumps([method, *arguments]).encode() + b"\n"
            line = await asyncio.wait_for(self._exchange(request), self._timeout + _SPARE_SECONDS)
        self._spent = (0 if method == "reset" else self._spent) + time.monotonic() - started
        lost = "timed_out" if self._spent > self._timeout + GRACE_SECONDS else "died"
        reply: Reply = json.loads(line) if line else {"failure": lost}
        if kind := reply.get("failure"):
            late = f"took over env.episode_timeout={self._timeout:g} seconds{reply.get('place', '')}"
            raise EnvFailedError(kind, reply.get("message") or ("ended its process" if kind == "died" else late))
        self.is_ready = True
        # An error's text may quote a key. It would become tokens, which frameworks dump and the model may learn.
        return reply | {name: self._redactor.masked_in(reply[name]) for name in reply.keys() & {"text", "fault"}}

    def is_alive(self) -> bool:
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK))
        except OSError as problem:
            return isinstance(problem, BlockingIOError)

    def close(self) -> None:
        """Have it close its env, and end."""
        self._socket.close()

    async def _exchange(self, request: bytes) -> bytes:
        loop, line = asyncio.get_running_loop(), bytearray()
        await loop.sock_sendall(self._socket, request)
        while not line.endswith(b"\n"):
            if not (part := await loop.sock_recv(self._socket, 65_536)):
                return b""
            line += part
        return bytes(line)


class Pool:
    """An env's workers: as many as have been in use at once."""

    def __init__(
        self,
        python: str,
        folder: Path,
        agent: Agent,
        timeout: float,
        longest: int,
        secrets: Sequence[str] = (),
        **options: Any,
    ) -> None:
        """`longest` is the most characters of an observation. `options` go to Popen."""
        self.agent, self._timeout, self._options = agent, timeout, options
        self._file, self._redactor = folder / agent.file, Redactor(secret_values(secrets).values())
        settings = json.dumps(asdict(agent) | {"timeout": timeout, "longest_text": longest})
        self._command = [python, "-c", _START, str(self._file), settings, str(Path(__file__).parent)]
        self._lock, self._idle = threading.Lock(), list[Worker]()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._not_loaded: RewardNotLoadedError | None = None
        self.tools: Sequence[Schema] = ()
        self.has_reward = False
        """Whether a class has `get_reward`. Like `tools`, this is known once there has been a worker."""

    @contextlib.asynccontextmanager
    async def worker(self) -> AsyncIterator[Worker]:
        """Lend a worker for one episode. If that ends in any exception, the worker closes its env and ends."""
        worker = self._take() or await asyncio.to_thread(self._fork)
        try:
            yield worker
        except BaseException:
            worker.close()
            raise
        if worker.is_ready:
            self._idle.append(worker)
        else:
            worker.close()

    def close(self) -> None:
        """End all processes. This is optional: they also end with this one, and a later episode starts new ones."""
        while self._idle:
            self._idle.pop().close()
        with self._lock:
            self._stop()

    def _take(self) -> Worker | None:
        with contextlib.suppress(IndexError):
            while not (worker := self._idle.pop()).is_alive():
                worker.close()
            return worker
        return None

    def _fork(self) -> Worker:
        with self._lock:
            if self._not_loaded:
                raise self._not_loaded
            if self._server is None or self._server[0].poll() is not None:
                self._stop()
                self._start()
            assert self._server is not None
            ours, theirs = socket.socketpair()
            with theirs, contextlib.suppress(OSError):  # The episode then finds that its worker has died.
                socket.send_fds(self._server[1], [b"."], [theirs.fileno()])
        return Worker(ours, self._timeout, self._redactor)

    def _start(self) -> None:
        control, theirs = socket.socketpair()
        with theirs:
            options = {"stdin": theirs, "cwd": self._file.parent, "start_new_session": True, **self._options}
            self._server = subprocess.Popen(self._command, **options), control
        control.settimeout(_LOAD_SECONDS)
        try:
            with control.makefile("rb") as replies:
                greeting = json.loads(replies.readline() or '{"message": "ended its process"}')
        except OSError:
            greeting = {"message": f"did not end within {_LOAD_SECONDS:g} s"}
        if "tools" not in greeting:
            self._stop()
            message = f"Loading {self._file.name} {greeting['message']}"
            self._not_loaded = RewardNotLoadedError(message, bool(greeting.get("lacks_module")))
            raise self._not_loaded
        self.tools, self.has_reward = greeting["tools"], greeting["has_reward"]

    def _stop(self) -> None:
        if self._server:
            (process, control), self._server = self._server, None
            control.close()
            try:
                process.wait(2 * GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
