"""Connects the run's reward function to SkyRL."""

from __future__ import annotations

import asyncio
import functools
import itertools
import uuid
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import rlrun_reward
import rlrun_samples
from rlrun_skyrl_samples import is_training, length_and_finish, total
from skyrl_gym.envs import registration
from skyrl_gym.envs.base_text_env import BaseTextEnv

_SAMPLE = "rlrun_sample"
_graded: dict[str, Any] = {}
"""Responses or transcripts, and their results, by sample id: passed from each env to the caller that asked for it."""


class RewardEnv(BaseTextEnv):
    """A single-turn SkyRL env that grades with the run's reward function."""

    has_graded = False
    """Whether any instance in this process has graded a response."""

    def __init__(self, env_config: object, extras: Mapping[str, Any]) -> None:
        super().__init__()
        self._extras = extras
        self._metrics: dict[str, float] = {}

    def step(self, action: str) -> dict[str, Any]:
        result = rlrun_reward.score(action, self._extras["problem"])
        note_grade(self._extras, action, result)
        self._metrics = dict(result.extras)
        return {"observations": [], "reward": result.reward, "done": True, "metadata": {}}

    def get_metrics(self) -> dict[str, float]:
        return self._metrics


def note_grade(extras: Mapping[str, Any], response: str | Mapping[str, Any], result: Any) -> None:
    _graded[extras.get(_SAMPLE, "")], RewardEnv.has_graded = (response, result), True


def use(trainer: Any, name: str, drawn: Any) -> None:
    """Register the env, resolve the failed rewards of each batch, and add its samples to `drawn`."""
    if name not in registration.registry:
        registration.register(name, RewardEnv)
    _skip_special_tokens(trainer)
    generate, config = trainer.generator.generate, trainer.cfg
    step_size = config.trainer.train_batch_size * config.generator.n_samples_per_prompt
    moment, so_far = None, list[Any]()

    @functools.wraps(generate)
    async def generate_and_settle(batch: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal moment, so_far
        extras = [{**one, _SAMPLE: uuid.uuid4().hex} for one in batch["env_extras"]]
        output = await _by_temperature(lambda part: generate(part, *args, **kwargs), {**batch, "env_extras": extras})
        if not RewardEnv.has_graded:
            raise RuntimeError(
                f"{type(trainer.generator).__name__} gave its own rewards and never asked SkyRL's env, so env.reward "
                "would be ignored. Use env=native with this backend.entrypoint, or remove the entry point."
            )
        # An evaluation, or a step with dynamic sampling, may come in several batches.
        if moment != (is_training(batch), trainer.global_step):
            moment, so_far = (is_training(batch), trainer.global_step), []
        rewards = output["rewards"]
        graded = [_graded.pop(one[_SAMPLE], ("", None)) for one in extras]
        results = [_result(result, total(reward)) for (_, result), reward in zip(graded, rewards, strict=True)]
        so_far = rlrun_reward.settle(so_far + results, step_size if is_training(batch) else 0)
        samples = []
        for index, final in enumerate(so_far[-len(results) :]):
            if results[index].failure:
                value, given = final.reward if is_training(batch) else final.score, rewards[index]
                rewards[index] = [0.0] * (len(given) - 1) + [value] if isinstance(given, list) else value
            call = extras[index]["problem"], graded[index][0]
            if isinstance(graded[index][0], str):
                samples.append(rlrun_samples.graded(final, *call, *length_and_finish(output, index)))
            else:
                samples.append(rlrun_samples.played(final, *call))
        drawn.add(batch, samples)
        return output

    trainer.generator.generate = generate_and_settle


async def _by_temperature(generate: Callable[[Any], Awaitable[Any]], batch: Mapping[str, Any]) -> Any:
    """Sample each held-out set at its own temperature. A batch has one for all, so it is cut where that changes."""
    if is_training(batch):
        return await generate(batch)
    usual, parts, start = batch["sampling_params"]["temperature"], [], 0
    wanted = (rlrun_reward.tag_of(one["problem"]).get("temperature", usual) for one in batch["env_extras"])
    for temperature, rows in itertools.groupby(wanted):
        end = start + len(list(rows))
        part = {name: value[start:end] if isinstance(value, list) else value for name, value in batch.items()}
        parts.append(part | {"sampling_params": batch["sampling_params"] | {"temperature": temperature}})
        start = end
    return functools.reduce(_joined, await asyncio.gather(*map(generate, parts)))


def _joined(first: Any, second: Any) -> Any:
    """Join two outputs' lists of samples. Their metrics are not needed: an evaluation computes its own."""
    if isinstance(first, dict):
        return {name: _joined(value, second[name]) if name in second else value for name, value in first.items()}
    return first + second if isinstance(first, list) else first


def _skip_special_tokens(trainer: Any) -> None:
    """SkyRL's HTTP client decodes them too, so that the reward would see a response end in its end token."""

    async def detokenize(_: object, token_ids: list[list[int]]) -> list[str]:
        return trainer.tokenizer.batch_decode(token_ids, skip_special_tokens=True)

    client: Any = type(getattr(trainer, "inference_engine_client", None))  # The instance is pickled for the workers.
    if hasattr(client, "detokenize"):
        client.detokenize = detokenize


def _result(graded: Any, reward: float) -> Any:
    """Return a sample's result. `reward` is what SkyRL would train on, which includes the penalty."""
    if graded is None:
        return rlrun_reward.Result(reward, reward)
    failure = graded.failure and graded.failure._replace(penalty=graded.score - reward)
    return rlrun_reward.Result(graded.score, reward, graded.extras, failure)
