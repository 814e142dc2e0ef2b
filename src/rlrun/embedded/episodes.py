"""Episodes in step: the model takes a turn in all of them at once, so the batches do not depend on the envs' timing."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Sequence

from rlrun.embedded.decoding import Memory
from rlrun.embedded.prompts import Problem
from rlrun.embedded.samples import Sample
from rlrun.runtime.episode import Episode, Turn
from rlrun.runtime.player import Player
from rlrun.runtime.reward import Result

GenerateTurns = Callable[[Sequence[Sample], Sequence[Memory]], None]
Played = tuple[Sample, Episode, Result]


def play(player: Player, problems: Sequence[Problem], generate: GenerateTurns, rng: random.Random) -> list[Played]:
    seeded, size = [(problem, rng.random()) for problem in problems], player.at_once
    waves = (seeded[first : first + size] for first in range(0, len(seeded), size))
    return [one for wave in waves for one in asyncio.run(_Wave(player, generate, len(wave)).play(wave))]


class _Wave:
    """Episodes that are under way together."""

    def __init__(self, player: Player, generate: GenerateTurns, size: int) -> None:
        self._player, self._generate, self._playing = player, generate, size
        self._waiting: dict[int, tuple[Sample, Memory, asyncio.Future[None]]] = {}

    async def play(self, problems: Sequence[tuple[Problem, float]]) -> list[Played]:
        return await asyncio.gather(*(self._play(number, *one) for number, one in enumerate(problems)))

    async def _play(self, number: int, problem: Problem, seed: float) -> Played:
        rng, memory = random.Random(seed), Memory()

        async def generate(tokens: list[int], limit: int) -> Turn:
            turn, done = Sample(tokens, limit, [rng.random() for _ in range(limit)]), asyncio.Future[None]()
            self._waiting[number] = turn, memory, done
            self._take_turn_if_all_wait()
            await done
            return Turn(turn.response, turn.log_probs, turn.entropies)

        episode, result = await self._player.play(
            [one._asdict() for one in problem.prompt], problem.for_reward, generate
        )
        self._playing -= 1
        self._take_turn_if_all_wait()
        return _for_training(episode), episode, result

    def _take_turn_if_all_wait(self) -> None:
        if self._waiting and len(self._waiting) == self._playing:
            turns, memories, waiters = zip(*(self._waiting.pop(one) for one in sorted(self._waiting)), strict=True)
            self._generate(turns, memories)
            for done in waiters:
                done.set_result(None)


def _for_training(episode: Episode) -> Sample:
    sample = Sample(episode.prompt)
    for before, turn in episode.turns:
        if before:
            sample.observations[len(sample.response)] = before
        sample.response += turn.tokens
        sample.log_probs += turn.log_probs or ()
        sample.entropies += turn.native
    return sample
