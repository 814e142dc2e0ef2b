"""Playing and grading a frozen run's episodes. A backend gives only its tokenizer, and a function that generates."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from .chat import Chat, Tokenizer
from .episode import Episode, Generate, Limits
from .episode_pool import Agent, Pool
from .reward import Grader, Result, own_grader, tag_of
from .reward_pool import RewardNotLoadedError
from .tool_calls import Message, NoToolsError

SPEC_FILE = "episodes.json"
_LONGEST_TOKEN = 64
"""In characters, on average. An observation is cut where it can no longer fit, to spare encoding it."""


@dataclass(frozen=True)
class Spec:
    """`episodes.json`: a run's envs, and the limits of its episodes."""

    agents: Sequence[Mapping[str, Any]]
    """Each is an `Agent`. A row's tag chooses one."""
    limits: Mapping[str, Any]
    timeout: float
    at_once: int
    template_kwargs: Mapping[str, Any]
    secrets: Sequence[str]


class Player:
    """Plays a run's episodes, from any event loop."""

    def __init__(
        self, env_folder: Path, tokenizer: Any, grader: Grader, *, processes: int = 1, context: int | None = None
    ) -> None:
        """`processes` is the number of the trainer's that play, and `context` the most tokens that its model takes."""
        spec = Spec(**json.loads((env_folder / SPEC_FILE).read_bytes()))
        total = min(spec.limits["total_tokens"], context or sys.maxsize)
        self._limits = Limits(**{**spec.limits, "total_tokens": total})
        self._chat, self._grader = Chat(Tokenizer.of(tokenizer, spec.template_kwargs)), grader
        settings = spec.timeout, _LONGEST_TOKEN * total, spec.secrets
        self._pools = [Pool(sys.executable, env_folder, Agent(**one), *settings) for one in spec.agents]
        self.at_once = max(1, spec.at_once // processes)
        self._places: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()

    async def play(
        self, messages: Sequence[Message], problem: str, generate: Generate, *, is_trained: bool = True
    ) -> tuple[Episode, Result]:
        """Play and grade one episode, whose step must still go through `settle`. Only training has a penalty."""
        episode, tag = Episode(messages, self._chat, self._limits), tag_of(problem)
        pool = self._pools[tag["agent"]] if "agent" in tag else None
        places = self._places.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self.at_once))
        try:
            async with places if pool else contextlib.nullcontext():
                await episode.play(generate, pool, json.loads(problem)[1])
            if pool and not episode.outcome and tag.get("reward", 0) is None:
                raise RewardNotLoadedError("Nothing grades it: no tool class has get_reward(), and env.reward is null")
        except RewardNotLoadedError as failed:
            self._grader.stop(f"The env is unusable here. {failed}")
            raise
        except NoToolsError as unusable:
            self._grader.stop(f"env.tools cannot be used: the chat template {unusable}")
            raise
        # The overlong penalty is measured against the limit of one turn.
        longest = max((len(turn.tokens) for _, turn in episode.turns if is_trained), default=0)
        return episode, await self._grader.score_async(episode.reply, problem, longest, episode.outcome)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()


_players: dict[int, Player] = {}


def own_player(tokenizer: Any, processes: int = 1) -> Player:
    """Return the player of the run that holds this copy."""
    if os.getpid() not in _players:
        folder = Path(os.path.abspath(__file__)).parents[1]
        _players[os.getpid()] = Player(folder, tokenizer, own_grader(), processes=processes)
    return _players[os.getpid()]
