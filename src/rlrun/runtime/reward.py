"""Grading responses with a frozen run's reward, from any thread or event loop.

Adapters import this as `rlrun_reward`, from a copy in the run folder, which is why its imports are relative.
"""

from __future__ import annotations

import asyncio
import json
import math
import os
import random
import sys
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from .reward_failures import OF_THE_ENV, Tally, request_stop
from .reward_pool import Function, Pool, Reply, RewardNotLoadedError, Worker
from .secrets import Redactor, secret_values

SPEC_FILE = "reward.json"
RETRY_PAUSES = (1, 4, 15)
"""In seconds."""
ENV_FAILED = "is missing, as the env "
"""Every failure's message completes "The reward ..."."""
_TRIAL_CALLS = 8
_LOAD_SECONDS = 600.0
_CALLS_AT_ONCE = 256
_MESSAGE_LENGTH = 500


@dataclass(frozen=True)
class Spec:
    """`reward.json`: a run's reward function, and its settings."""

    file: str
    """Relative to the env's folder. It is empty if only envs give rewards."""
    function: str
    timeout: float
    workers: int
    failed_reward: float | None = None
    max_failure_rate: float = 0.5
    max_response_tokens: int = 0
    overlong_buffer_tokens: int = 0
    overlong_penalty: float = 0.0
    secrets: Sequence[str] = ()
    package: str = ""
    largest_batch: int = 0
    """The samples of a step, or of an evaluation if that has more."""
    response_prefix: str = ""
    others: Sequence[Mapping[str, str]] = ()
    """The `file`, `function`, `package` and `response_prefix` of each further reward. A row's tag chooses one."""

    def penalty(self, response_tokens: int) -> float:
        """Return the overlong penalty, which grows from 0 to its full size over the buffer, and no further."""
        buffer = self.overlong_buffer_tokens
        excess = min(buffer, response_tokens - (self.max_response_tokens - buffer))
        return self.overlong_penalty * excess / buffer if excess > 0 else 0.0


@dataclass(frozen=True)
class Result:
    """The grade of one response."""

    score: float
    """What the function gave. For a failed call it is provisional until `Grader.settle` has seen the others."""
    reward: float
    """What is trained on: the score less the overlong penalty."""
    extras: dict[str, float] = field(default_factory=dict)
    """The other numbers of a returned dict."""
    failure: Failure | None = None

    @classmethod
    def of(
        cls, score: float, reward: float, failure: Sequence[Any] | None, extras: Mapping[str, float] | None = None
    ) -> Result:
        """Build a result from the plain values that travel with a framework's sample."""
        return cls(score, reward, dict(extras or {}), Failure(*failure) if failure else None)


class Failure(NamedTuple):
    """A failed call of the reward, with all that it takes to repeat the call in any process."""

    kind: str
    message: str
    response: str
    problem: str
    penalty: float


class RewardFailingError(RuntimeError):
    """Too many calls fail for training to mean anything."""


class Grader:
    """Calls a run's reward in worker processes, and retries or scores the calls that fail."""

    def __init__(self, env_folder: Path) -> None:
        self._spec = spec = Spec(**json.loads((env_folder / SPEC_FILE).read_bytes()))
        rewards = [spec, *(replace(spec, **dict[str, Any](other)) for other in spec.others)]
        self._pools = [(_pool(one, env_folder), one.response_prefix) for one in rewards]
        self._run_dir, self._tally = env_folder.parent, Tally(env_folder.parent)
        self._threads = ThreadPoolExecutor(_CALLS_AT_ONCE, thread_name_prefix="reward")
        self._lowest, self._failed_in_a_row, self._lock = 0.0, list[Result](), threading.Lock()

    def score(self, response: str, problem: str, response_tokens: int = 0, outcome: Reply | None = None) -> Result:
        """Grade one sample, whose step must still go through `settle`.

        `problem` is the text that its row carries. `outcome` is an env's own score or failure, and spares the call.
        """
        result = self._counted(response, problem, self._spec.penalty(response_tokens), outcome)
        # Dynamic sampling drops groups that all fail, and would draw others for ever without ending the step.
        with self._lock:
            if not result.failure:
                self._failed_in_a_row.clear()
            elif self._spec.largest_batch:
                self._failed_in_a_row.append(result)
            if len(self._failed_in_a_row) > self._spec.largest_batch:
                failed, self._failed_in_a_row = self._failed_in_a_row, []
                self._retried(failed, len(failed))
        return result

    async def score_async(
        self, response: str, problem: str, response_tokens: int = 0, outcome: Reply | None = None
    ) -> Result:
        return await asyncio.wrap_future(self._threads.submit(self.score, response, problem, response_tokens, outcome))

    def score_all(self, responses: Sequence[str], problems: Sequence[str], tokens: Sequence[int] = ()) -> list[Result]:
        """Grade a whole step or evaluation, and return its final results."""
        penalties = map(self._spec.penalty, tokens or [0] * len(responses))
        return self.settle(list(self._threads.map(self._counted, responses, problems, penalties)))

    def settle(self, results: Sequence[Result], expected: int = 0) -> list[Result]:
        """Return the final results of a step or an evaluation. Give the number `expected` if more are to come."""
        results = self._retried(results, max(len(results), expected))
        if self._spec.failed_reward is not None:
            return results
        graded = [result for result in results if not result.failure]
        score = min([0.0, *(result.score for result in graded)])
        reward = min([0.0, *(result.reward for result in graded)])
        failed_score = score if graded else math.nan
        return [
            replace(one, score=failed_score, reward=min(reward, score - one.failure.penalty)) if one.failure else one
            for one in results
        ]

    def stop(self, why: str) -> None:
        """Have the run end as failed."""
        request_stop(self._run_dir, one_safe_line(why, self._spec.secrets))

    def close(self) -> None:
        """Stop the workers. This is optional: they also end with this process, and a later call starts new ones."""
        for pool, _ in self._pools:
            pool.close()

    def _retried(self, given: Sequence[Result], calls: int) -> list[Result]:
        """Retry failed calls until their rate is within the limit, and raise if it stays above."""
        results, spec, retries = list(given), self._spec, 0
        for pause in (*RETRY_PAUSES, None):
            failed = {index: result.failure for index, result in enumerate(results) if result.failure}
            if not failed or len(failed) / calls <= spec.max_failure_rate:
                return results
            # An episode cannot be played again from here.
            repeatable = [index for index, one in failed.items() if not one.kind.startswith(OF_THE_ENV)]
            if pause is None or not repeatable:
                break
            retries += 1
            print(f"rlrun: {len(failed):,} of {calls:,} reward calls failed. Retrying in {pause} s.", file=sys.stderr)
            time.sleep(pause)
            # A few go first: each call to a judge that is still down may take the whole time limit.
            indices = random.Random(pause).sample(repeatable, len(repeatable))
            for part in (indices[:_TRIAL_CALLS], indices[_TRIAL_CALLS:]):
                with ThreadPoolExecutor(_CALLS_AT_ONCE) as threads:  # The others may all be waiting for this.
                    again = list(threads.map(self._repeat, [failed[index] for index in part]))
                for index, result in zip(part, again, strict=True):
                    results[index] = result
                if all(result.failure for result in again):
                    break
        example = next(iter(failed.values())).message.rstrip(".")
        retried = f", and on {retries} retries" if retries else ""
        reason = (
            f"the reward failed on {len(failed):,} of {calls:,} samples{retried}, which is "
            f"over env.max_failure_rate={spec.max_failure_rate:g}. For example, it {example}. "
            "The same command resumes the run, once the cause is gone or that limit is raised"
        )
        request_stop(self._run_dir, reason)
        raise RewardFailingError(reason)

    def _repeat(self, failure: Failure) -> Result:
        return self._call(failure.response, failure.problem, failure.penalty)

    def _counted(self, response: str, problem: str, penalty: float, outcome: Reply | None = None) -> Result:
        if outcome and "failure" in outcome:
            outcome = {"failure": OF_THE_ENV + outcome["failure"], "message": ENV_FAILED + outcome["message"]}
        call = response, problem, penalty
        result = self._result(outcome, *call) if outcome else self._call(*call)
        if result.failure:
            self._tally.add(result.failure.kind, result.failure.message)
        return result

    def _call(self, response: str, problem: str, penalty: float) -> Result:
        pool, prefix = self._pools[tag_of(problem).get("reward", 0) if self._spec.others else 0]
        try:
            reply = pool.call(prefix + response, problem)
        except RewardNotLoadedError as failed:
            self.stop(f"env.reward is unusable here. {failed}")
            raise
        return self._result(reply, response, problem, penalty)

    def _result(self, reply: Reply, response: str, problem: str, penalty: float) -> Result:
        spec = self._spec
        if kind := reply.get("failure"):
            failure = Failure(kind, describe_failure(reply, spec.timeout, spec.secrets), response, problem, penalty)
            score = self._lowest if spec.failed_reward is None else spec.failed_reward
            return Result(score, score - penalty, failure=failure)
        self._lowest = min(self._lowest, reply["score"])
        return Result(reply["score"], reply["score"] - penalty, reply["extras"])


def _pool(spec: Spec, env_folder: Path) -> Pool:
    function = Function(env_folder / spec.file, spec.function, spec.package)
    return Pool(lambda: Worker(sys.executable, function, spec.timeout, load_timeout=_LOAD_SECONDS), spec.workers)


def tag_of(problem: str) -> Mapping[str, Any]:
    """Return what a row carries: its `set`, `reward` and `agent`, and if held out its `row` and `temperature`."""
    return next(iter(json.loads(problem)[3:]), {})


def describe_failure(reply: Reply, timeout: float, secrets: Collection[str]) -> str:
    """Return the phrase that completes "The reward ..."."""
    return one_safe_line(reply.get("message") or f"took over env.reward_timeout={timeout:g} seconds", secrets)


def one_safe_line(message: str, secrets: Collection[str]) -> str:
    masked = Redactor(secret_values(secrets).values()).masked(message.encode(errors="replace"))
    return " ".join(masked.decode(errors="replace").split())[:_MESSAGE_LENGTH]


_graders: dict[int, Grader] = {}
_lock = threading.Lock()


def own_grader() -> Grader:
    """Return the grader of the run that holds this copy. A forked process must not share its parent's pipes."""
    with _lock:
        if os.getpid() not in _graders:
            _graders[os.getpid()] = Grader(Path(os.path.abspath(__file__)).parents[1])
        return _graders[os.getpid()]


def score(response: str, problem: Any, response_tokens: int = 0) -> Result:
    return own_grader().score(response, str(problem), int(response_tokens))


async def score_async(response: str, problem: Any, response_tokens: int = 0) -> Result:
    return await own_grader().score_async(response, str(problem), int(response_tokens))


def settle(results: Sequence[Result], expected: int = 0) -> list[Result]:
    return own_grader().settle(results, expected)
