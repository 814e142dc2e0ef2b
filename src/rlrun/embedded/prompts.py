"""A frozen run's env, and its problems as tokens: within the length limits, and in the order of training."""

from __future__ import annotations

import json
import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rlrun.backends.embedded.options import LAYOUT
from rlrun.config.schema import Rollout
from rlrun.envs.data import Message, for_reward, shuffled
from rlrun.envs.layout import ENV_FOLDER
from rlrun.runtime.chat import render_with
from rlrun.runtime.reward import Grader

log = logging.getLogger(__name__)


class Problem(NamedTuple):
    """One row of a frozen run's data."""

    prompt: Sequence[Message]
    for_reward: str


@dataclass(frozen=True)
class Prompt:
    """A tokenised problem, and the room that is left for its response."""

    tokens: Sequence[int]
    max_response_tokens: int
    problem: Problem


def open_env(run_dir: Path) -> tuple[list[Problem], list[Problem], Grader]:
    """Return the training problems, the held-out ones, and their grader."""
    return _problems(LAYOUT.train(run_dir)), _problems(LAYOUT.eval(run_dir)), Grader(run_dir / ENV_FOLDER)


def encode(problems: Sequence[Problem], tokenizer: Any, rollout: Rollout, context: int | None) -> list[Prompt]:
    """Tokenise the problems, and leave out those that are too long."""
    prompts = []
    for problem in problems:
        tokens = _tokens(problem.prompt, tokenizer, rollout.template_kwargs)
        limits = [total - len(tokens) for total in (rollout.max_total_tokens, context) if total]
        limits += [rollout.max_response_tokens] if rollout.max_response_tokens else []
        if min(limits) > 0 and len(tokens) <= (rollout.max_prompt_tokens or len(tokens)):
            prompts.append(Prompt(tokens, min(limits), problem))
    if len(prompts) < len(problems):
        log.warning("%d of %d prompts are too long, and are left out", len(problems) - len(prompts), len(problems))
    return prompts


class Order:
    """The order of prompts: a new shuffle each epoch, without its incomplete last batch. It has no state to save."""

    def __init__(self, prompts: Sequence[Prompt], per_step: int, seed: int | None) -> None:
        """Shuffle by `seed`, or keep the data's own order if it is None."""
        self._prompts, self._per_step, self._seed = prompts, per_step, seed
        self._shuffle: tuple[int, list[int]] = (-1, [])

    def batch(self, step: int) -> list[Prompt]:
        """Return the prompts of rollout `step`, counted from 1."""
        epoch, place = divmod(step - 1, len(self._prompts) // self._per_step)
        if self._shuffle[0] != epoch:
            indices = range(len(self._prompts))
            self._shuffle = epoch, list(indices) if self._seed is None else shuffled(indices, f"{self._seed} {epoch}")
        first = place * self._per_step
        return [self._prompts[index] for index in self._shuffle[1][first : first + self._per_step]]

    def spare_batch(self, seed: str) -> list[Prompt]:
        """Draw prompts to replace those that dynamic sampling dropped, without changing later steps."""
        return random.Random(seed).sample(self._prompts, self._per_step)


def _tokens(messages: Sequence[Message], tokenizer: Any, variables: Mapping[str, Any]) -> list[int]:
    text = render_with(tokenizer, [message._asdict() for message in messages], variables)
    return list(tokenizer(text, add_special_tokens=not tokenizer.chat_template).input_ids)


def _problems(path: Path) -> list[Problem]:
    with path.open("rb") as file:
        return [_problem(**row) for row in map(json.loads, file)]


def _problem(prompt: list[dict[str, str]], problem: str) -> Problem:
    has_prompt = len(json.loads(problem)) > 2  # A run folder of format 1 has only the answer and the row.
    return Problem([Message(**message) for message in prompt], problem if has_prompt else for_reward(problem, prompt))
