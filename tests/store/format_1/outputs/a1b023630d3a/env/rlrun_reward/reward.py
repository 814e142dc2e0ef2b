"""Grading responses with a frozen run's reward, from any thread or event loop.

Adapters import this as `rlrun_reward`, from a copy in the run folder, which is why its imports are relative.
"""

from __future__ import annotations

import asyncio
import json
import os
import sys
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .reward_failures import Tally, note_not_loaded
from .reward_pool import Function, Pool, Reply, RewardNotLoadedError, Worker
from .secrets import Redactor, secret_values

SPEC_FILE = "reward.json"
_LOAD_SECONDS = 600.0
_CALLS_AT_ONCE = 256
_MESSAGE_LENGTH = 500


@dataclass(frozen=True)
class Spec:
    file: str
    """Relative to the env's folder."""
    function: str
    timeout: float
    workers: int
    failed_reward: float = 0.0
    max_response_tokens: int = 0
    overlong_buffer_tokens: int = 0
    overlong_penalty: float = 0.0
    secrets: Sequence[str] = ()
    package: str = ""

    def penalty(self, response_tokens: int) -> float:
        """It grows from 0 to its full size over the buffer, and no further."""
        buffer = self.overlong_buffer_tokens
        excess = min(buffer, response_tokens - (self.max_response_tokens - buffer))
        return self.overlong_penalty * excess / buffer if excess > 0 else 0.0


@dataclass(frozen=True)
class Result:
    score: float
    """What the function gave, or `env.failed_reward`."""
    penalty: float = 0.0
    extras: dict[str, float] = field(default_factory=dict)
    """The other numbers of a returned dict."""
    failure: str | None = None

    @property
    def reward(self) -> float:
        return self.score - self.penalty


class Grader:
    def __init__(self, env_folder: Path) -> None:
        self._spec = spec = Spec(**json.loads((env_folder / SPEC_FILE).read_bytes()))
        function = Function(env_folder / spec.file, spec.function, spec.package)
        self._pool = Pool(
            lambda: Worker(sys.executable, function, spec.timeout, load_timeout=_LOAD_SECONDS), spec.workers
        )
        self._run_dir, self._tally = env_folder.parent, Tally(env_folder.parent)
        self._threads = ThreadPoolExecutor(_CALLS_AT_ONCE, thread_name_prefix="reward")

    def score(self, response: str, problem: str, response_tokens: int = 0) -> Result:
        """`problem` is the text that a row of the frozen data carries."""
        spec = self._spec
        try:
            reply = self._pool.call(response, problem)
        except RewardNotLoadedError as failed:
            note_not_loaded(self._run_dir, one_safe_line(str(failed), spec.secrets))
            raise
        if failure := reply.get("failure"):
            self._tally.add(failure, describe_failure(reply, spec.timeout, spec.secrets))
            return Result(spec.failed_reward, spec.penalty(response_tokens), failure=failure)
        return Result(reply["score"], spec.penalty(response_tokens), reply["extras"])

    async def score_async(self, response: str, problem: str, response_tokens: int = 0) -> Result:
        return await asyncio.wrap_future(self._threads.submit(self.score, response, problem, response_tokens))

    def score_all(self, responses: Sequence[str], problems: Sequence[str]) -> list[Result]:
        return list(self._threads.map(self.score, responses, problems))

    def close(self) -> None:
        """Optional: workers also end with this process, and a later call starts new ones."""
        self._pool.close()


def describe_failure(reply: Reply, timeout: float, secrets: Collection[str]) -> str:
    """What completes "The reward ..."."""
    return one_safe_line(reply.get("message") or f"took over env.reward_timeout={timeout:g} seconds", secrets)


def one_safe_line(message: str, secrets: Collection[str]) -> str:
    masked = Redactor(secret_values(secrets).values()).masked(message.encode(errors="replace"))
    return " ".join(masked.decode(errors="replace").split())[:_MESSAGE_LENGTH]


_graders: dict[int, Grader] = {}
_lock = threading.Lock()


def _own_grader() -> Grader:
    """That of the run which holds this copy. A forked process must not share its parent's pipes."""
    with _lock:
        if os.getpid() not in _graders:
            _graders[os.getpid()] = Grader(Path(os.path.abspath(__file__)).parents[1])
        return _graders[os.getpid()]


def score(response: str, problem: Any, response_tokens: int = 0) -> Result:
    return _own_grader().score(response, str(problem), int(response_tokens))


async def score_async(response: str, problem: Any, response_tokens: int = 0) -> Result:
    return await _own_grader().score_async(response, str(problem), int(response_tokens))
