"""Playing one episode with replies that are given, in the trainer's interpreter if that is on this machine."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlrun.config.schema import Run
from rlrun.envs.agent_code import CAPACITY_CLASS, AgentCode
from rlrun.findings import Finding, Level, count, error, finding, needs, note, warning
from rlrun.plan.reward_trial import INCLUDE, Interpreter
from rlrun.probe.tokenizer import WORDS, Tokenizer, UnreadableError
from rlrun.runtime import chat
from rlrun.runtime.episode import Episode, Limits, Turn
from rlrun.runtime.episode_pool import EnvFailedError, Pool
from rlrun.runtime.reward import one_safe_line
from rlrun.runtime.reward_pool import RewardNotLoadedError
from rlrun.runtime.tool_calls import Message, NoToolsError, json_in_tags, reader_for
from rlrun.store.env import copy_agent

Replier = Callable[[Sequence[Message]], str | None]
"""From the transcript so far, the next reply, or None to stop."""

_YOURS = "your replies"
_TURN, _TOTAL = "rollout.max_response_tokens", "rollout.max_total_tokens"
_LONGEST_TEXT = 10_000_000


@dataclass(frozen=True)
class Played:
    """An episode, unless the env could not be loaded."""

    episode: Episode | None
    prompt: str
    """As the model sees it, with the env's text and the tools."""
    findings: Sequence[Finding]


@dataclass(frozen=True)
class EpisodeTrial:
    """An interaction or a set of tools, and a row to play."""

    code: AgentCode
    messages: str
    """The row's prompt, in JSON."""
    problem: str
    where: str
    """The row, in words."""
    reward_key: str | None
    """None if the row's set has no reward function."""
    interpreter: Interpreter
    tokenizer: Tokenizer
    limits: Limits
    timeout: float
    is_local: bool
    """Whether the trainer sees the network as this process does."""

    @classmethod
    def of(
        cls,
        run: Run,
        code: AgentCode,
        row: tuple[Sequence[Message], str, str],
        reward_key: str | None,
        tokenizer: Tokenizer | None,
    ) -> EpisodeTrial:
        (messages, problem, where), rollout = row, run.rollout
        limits = Limits(
            rollout.max_turns, rollout.max_response_tokens or sys.maxsize, rollout.episode_tokens or sys.maxsize
        )
        settings = limits, run.env.episode_timeout, not run.launcher.properties.is_multi_node
        try:
            (tokenizer := tokenizer or WORDS).lengths([messages])
        except UnreadableError:
            tokenizer = WORDS
        return cls(code, json.dumps(messages), problem, where, reward_key, Interpreter.of(run), tokenizer, *settings)

    def findings(self) -> Sequence[Finding]:
        return self.play(None).findings

    def play(self, given: Replier | None) -> Played:
        """Play with the user's replies, or else with one plain reply."""
        reply, replies = (given, _YOURS) if given else (in_turn(["I do not know."]), "a plain reply")
        # A token is a character here, so that a trial needs no vocabulary, and shows each text as it was given.
        characters = chat.Tokenizer(self.tokenizer.render, _code_points, _text, eos=sys.maxsize)
        try:
            reader = reader_for(self.tokenizer.render)
        except NoToolsError:  # The template is not here, or its own check refuses it.
            reader = json_in_tags
        limits = Limits(self.limits.turns, sys.maxsize, sys.maxsize)
        episode = Episode(json.loads(self.messages), chat.Chat(characters, reader), limits)

        async def generate(*_: object) -> Turn:
            text = None if episode.outcome else reply(episode.messages)
            return Turn([] if text is None else [*_code_points(text), sys.maxsize])

        try:
            # `asyncio.run` would hold back a Ctrl-C until the line that is being typed has ended.
            with self._pool() as pool, contextlib.closing(asyncio.new_event_loop()) as loop:
                loop.run_until_complete(episode.play(generate, pool, json.loads(self.problem)[1]))
                prompt = _text(episode.prompt)
                found = [*self._failure(episode, replies), *self._grading(pool), *self._lengths(episode, replies)]
        except RewardNotLoadedError as problem:
            return Played(None, "", [self._not_loaded(problem)])
        except OSError as problem:
            return Played(
                None, "", [warning("env-not-tried", f"The env could not be tried: {problem}.", self.code.key)]
            )
        return Played(episode, prompt, found)

    def check_sessions(self, wanted: int) -> Sequence[Finding]:
        """Refuse more episodes at once than an OpenEnv server has sessions."""

        async def ask(pool: Pool) -> str:
            async with pool.worker() as env:
                limit = str((await env.request("reset", {"wanted": wanted}))["text"])
                await env.request("close")
            return limit

        with contextlib.suppress(EnvFailedError, RewardNotLoadedError, OSError), self._pool(CAPACITY_CLASS) as pool:
            if limit := asyncio.run(ask(pool)):
                message = f"{self.code.url} allows {count(int(limit), 'session')}, and the run would open {wanted:,}."
                otherwise, fix = "a higher max_concurrent_envs on the server", [f"env.max_episodes={limit}"]
                return [error("too-few-sessions", message, "env.max_episodes", fix=fix, otherwise=otherwise)]
        return []

    @contextlib.contextmanager
    def _pool(self, interaction: str = "") -> Iterator[Pool]:
        own = self.interpreter
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
            agent = copy_agent(self.code, Path(folder), 0)
            agent = replace(agent, interaction=interaction or agent.interaction)
            options = {"stderr": log, "env": os.environ | dict(own.variables)}
            pool = Pool(
                own.python or sys.executable, Path(folder), agent, self.timeout, _LONGEST_TEXT, own.secrets, **options
            )
            with contextlib.closing(pool):
                yield pool

    def _failure(self, episode: Episode, replies: str) -> Iterator[Finding]:
        if not (episode.outcome and "failure" in episode.outcome):
            return
        what = one_safe_line(episode.outcome["message"], self.interpreter.secrets).rstrip(".")
        if episode.turns:
            message = f"Played on {self.where}, with {replies}, {self._name} {what}. Such an episode counts as failed."
            yield warning("env-fails", message, self.code.key)
        else:
            yield self._unusable(f"Started on {self.where}, {self._name} {what}.")

    def _grading(self, pool: Pool) -> Iterator[Finding]:
        if pool.tools and pool.has_reward and self.reward_key:
            message = f"A class of env.tools has get_reward(), so {self.reward_key} has no effect."
            yield warning("no-effect", message, self.reward_key, fix=[f"{self.reward_key}=null"])
        elif pool.tools and not (pool.has_reward or self.reward_key):
            yield self._unusable(
                "Nothing grades an episode. Add env.reward=FILE.py:FUNCTION, or get_reward() to a class."
            )

    def _lengths(self, episode: Episode, replies: str) -> Iterator[Finding]:
        """Say where training would have cut the episode off."""
        parts = [episode.prompt, *(part for before, turn in episode.turns for part in (before, turn.tokens))]
        prompt, *lengths = self.tokenizer.lengths_of([_text(part) for part in parts])
        longest, whole = max(lengths[1::2], default=0) + 1, prompt + sum(lengths)  # A turn has its end token too.
        total, limit = self.limits.total_tokens, self.limits.turn_tokens
        if prompt >= total:
            message = f"On {self.where}, the env's prompt has {prompt:,} tokens, and a whole episode only {total:,}."
            yield error("prompts-too-long", message, _TOTAL, fix=[f"{_TOTAL}={prompt + total}"])
        elif replies == _YOURS and longest > limit:
            message = f"A turn of yours has about {longest:,} tokens, so training would end the episode there."
            yield warning("episode-too-long", message, _TURN, fix=[f"{_TURN}={2 * longest}"])
        elif replies == _YOURS and whole >= total:
            message = f"This episode has about {whole:,} tokens, and training would cut it off at {total:,}."
            yield warning("episode-too-long", message, _TOTAL, fix=[f"{_TOTAL}={2 * whole}"])

    @property
    def _name(self) -> str:
        return self.code.url or ", ".join(f"{one.file.name}:{one.name}" for one in self.code.entries)

    def _not_loaded(self, problem: RewardNotLoadedError) -> Finding:
        python, what = self.interpreter.python, one_safe_line(str(problem), self.interpreter.secrets).rstrip(".")
        if problem.lacks_module and python is None:
            return note("env-not-tried", f"The trainer's interpreter is not on this machine. In this one: {what}.")
        if problem.lacks_module and self.code.url:
            command = shlex.join([str(python), "-m", "pip", "install", "websockets>=15"])
            return needs("missing-extra", f"OpenEnv needs websockets beside the trainer. Run: {command}", self.code.key)
        advice = f" {INCLUDE}, and install packages for {python}." if problem.lacks_module else ""
        return self._unusable(f"{what}.{advice}")

    def _unusable(self, message: str) -> Finding:
        is_elsewhere = self.interpreter.python is None or (self.code.url and not self.is_local)
        level: Level = "warning" if is_elsewhere else "error"
        doubt = " This was not where the trainer runs, so it may yet work." if is_elsewhere else ""
        return finding(level, "bad-env", message + doubt, self.code.key)


def in_turn(replies: Sequence[str]) -> Replier:
    left = iter(replies)
    return lambda _: next(left, None)


def _code_points(text: str) -> list[int]:
    return list(map(ord, text))


def _text(tokens: Sequence[int], _: bool = True) -> str:
    return "".join(chr(token) for token in tokens if token != sys.maxsize)
