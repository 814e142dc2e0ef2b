"""The episode loop: the model and an env take turns, and their tokens make one sequence that only ever grows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .chat import Chat, with_addition
from .episode_pool import EnvFailedError, Pool, Worker
from .reward_pool import Reply
from .tool_calls import Message


class Turn(NamedTuple):
    """What an engine generated."""

    tokens: Sequence[int]
    log_probs: Sequence[float] | None = None
    native: Any = None
    """Whatever else the backend needs back."""


Generate = Callable[[list[int], int], Awaitable[Turn]]
"""From all the tokens so far, and the most that may follow, the model's next turn."""


@dataclass(frozen=True)
class Limits:
    """Where a turn and an episode end."""

    turns: int
    turn_tokens: int
    total_tokens: int
    stop: Sequence[str] = ()


class Episode:
    """One sample, of one or more turns. It always ends on a token of the model's."""

    def __init__(self, messages: Sequence[Message], chat: Chat, limits: Limits) -> None:
        self._chat, self._limits, self._has_env = chat, limits, False
        self.messages = list(messages)
        """The transcript. Its last observation is not among the tokens, as nothing answers it."""
        self._opening = len(self.messages)
        self.prompt: list[int] = []
        self.turns: list[tuple[list[int], Turn]] = []
        """Each turn of the model's, after the tokens that were put before it."""
        self.reply = ""
        """The text of the last turn."""
        self.finish = "stop"
        self.outcome: Reply | None = None
        """The env's score or its failure. None leaves the last reply to the run's reward."""
        self._calls = self._failed_calls = 0
        self._rewards: Counter[str] = Counter()

    @property
    def response(self) -> list[int]:
        return [token for before, turn in self.turns for token in (*before, *turn.tokens)]

    @property
    def mask(self) -> list[int]:
        """1 for each token of the response that the model generated, and 0 for the others."""
        return [flag for before, turn in self.turns for flag in [0] * len(before) + [1] * len(turn.tokens)]

    @property
    def log_probs(self) -> list[float] | None:
        if any(turn.log_probs is None for _, turn in self.turns):
            return None
        return [value for before, turn in self.turns for value in (*[0.0] * len(before), *(turn.log_probs or ()))]

    @property
    def transcript(self) -> dict[str, Any]:
        """What the sample log needs, in plain values that can travel with a framework's sample."""
        shown = {"response": self.reply, "tokens": sum(self.mask), "finish": self.finish}
        played = {"messages": self.messages, "opening": self._opening, "turns": len(self.turns)}
        return shown | ({**played, "calls": self._calls, "failed_calls": self._failed_calls} if self._has_env else {})

    async def play(self, generate: Generate, pool: Pool | None, row: dict[str, Any]) -> None:
        """Play to the end. Without an env that is one turn."""
        if pool:
            self._has_env = True
            try:
                async with pool.worker() as env:
                    await self._play_with(generate, pool, env, row)
            except EnvFailedError as failed:
                self.outcome, self.finish = {"failure": failed.kind, "message": str(failed)}, "error"
        if not self.turns:  # A trainer needs tokens of every sample, even if its env failed at the start.
            self.prompt = self._chat.prompt(self.messages[: self._opening])[: self._limits.total_tokens - 1]
            if not await self._take_turn(generate, []) and not self.outcome:
                self.finish = "length"

    async def _play_with(self, generate: Generate, pool: Pool, env: Worker, row: dict[str, Any]) -> None:
        addition = (await env.request("reset", row))["text"]
        self.prompt = self._chat.prompt(self.messages, addition, pool.tools)
        if len(self.prompt) >= self._limits.total_tokens:
            message = f"made a prompt of {len(self.prompt):,} tokens, which leaves none of rollout.max_total_tokens"
            raise EnvFailedError("raised", message)
        self.messages = with_addition(self.messages, addition)
        self.finish = await self._take_turns(generate, pool, env)
        if pool.agent.interaction:
            self.outcome = {"score": self._rewards.pop("score", 0.0), "extras": dict(self._rewards)}
        elif pool.has_reward:
            self.outcome = await env.request("get_reward")
        await env.request("close")

    async def _take_turns(self, generate: Generate, pool: Pool, env: Worker) -> str:
        """Return why the episode ended."""
        before: list[int] = []
        while await self._take_turn(generate, before):
            observations, is_done = await (self._step(env) if pool.agent.interaction else self._call_tools(pool, env))
            self.messages += observations
            if is_done:
                return "stop"
            if len(self.turns) == self._limits.turns:
                return "turns"
            before = self._chat.between(self.turns[-1][1].tokens, observations)
        return "length"

    async def _take_turn(self, generate: Generate, before: list[int]) -> bool:
        """Let the model go on, and tell whether it ended its turn. An env is never given half of one."""
        tokens = [*self.prompt, *self.response, *before]
        room = min(self._limits.turn_tokens, self._limits.total_tokens - len(tokens))
        if room < 1 or not (turn := await generate(tokens, room)).tokens:
            return False
        self.turns.append((before, turn))
        self.reply = self._chat.text(turn.tokens)
        self.messages.append({"role": "assistant", "content": self.reply})
        # Engines disagree on a turn that ends just at its limit, so none is asked.
        has_stop = turn.tokens[-1] in self._chat.ends or any(text in self.reply for text in self._limits.stop)
        return len(turn.tokens) < room or has_stop

    async def _step(self, env: Worker) -> tuple[list[Message], bool]:
        given = await env.request("step", self._chat.spoken(self.reply))
        self._rewards.update({"score": given["score"], **given["extras"]})
        is_silent = given["done"] and not given["text"]
        return [] if is_silent else [{"role": "user", "content": given["text"]}], given["done"]

    async def _call_tools(self, pool: Pool, env: Worker) -> tuple[list[Message], bool]:
        results = []
        for call in self._chat.calls(self.turns[-1][1].tokens, pool.tools):
            self._calls += 1
            given = {"fault": call.fault} if call.fault else await env.request("call", call.name, call.arguments)
            self._failed_calls += "fault" in given
            text = f"Error: {given['fault']}" if "fault" in given else given["text"]
            results.append({"role": "tool", "name": call.name if call.name.isidentifier() else "", "content": text})
        return results, not results
