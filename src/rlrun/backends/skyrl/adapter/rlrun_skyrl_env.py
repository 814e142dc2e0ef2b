"""Connects the run's reward function to SkyRL."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import rlrun_reward
from skyrl_gym.envs import registration
from skyrl_gym.envs.base_text_env import BaseTextEnv

_SAMPLE = "rlrun_sample"
_graded: dict[str, Any] = {}
"""Results by sample id, passed from each env to the caller that asked for its sample."""


class RewardEnv(BaseTextEnv):
    """A single-turn SkyRL env that grades with the run's reward function."""

    has_graded = False
    """Whether any instance in this process has graded a response."""

    def __init__(self, env_config: object, extras: Mapping[str, Any]) -> None:
        super().__init__()
        self._problem, self._sample = extras["problem"], extras.get(_SAMPLE, "")
        self._metrics: dict[str, float] = {}

    def step(self, action: str) -> dict[str, Any]:
        result = _graded[self._sample] = rlrun_reward.score(action, self._problem)
        self._metrics, RewardEnv.has_graded = dict(result.extras), True
        return {"observations": [], "reward": result.reward, "done": True, "metadata": {}}

    def get_metrics(self) -> dict[str, float]:
        return self._metrics


def use(trainer: Any, name: str) -> None:
    """Register the env, and resolve the failed rewards of each batch."""
    if name not in registration.registry:
        registration.register(name, RewardEnv)
    generate, config = trainer.generator.generate, trainer.cfg
    step_size = config.trainer.train_batch_size * config.generator.n_samples_per_prompt
    moment, so_far = None, list[Any]()

    @functools.wraps(generate)
    async def generate_and_settle(batch: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal moment, so_far
        extras = [{**one, _SAMPLE: uuid.uuid4().hex} for one in batch["env_extras"]]
        output = await generate({**batch, "env_extras": extras}, *args, **kwargs)
        if not RewardEnv.has_graded:
            raise RuntimeError(
                f"{type(trainer.generator).__name__} gave its own rewards and never asked SkyRL's env, so env.reward "
                "would be ignored. Use env=native with this backend.entrypoint, or remove the entry point."
            )
        # An evaluation, or a step with dynamic sampling, may come in several batches.
        is_training = getattr(batch.get("batch_metadata"), "training_phase", "train") == "train"
        if moment != (is_training, trainer.global_step):
            moment, so_far = (is_training, trainer.global_step), []
        rewards = output["rewards"]
        results = [_result(one[_SAMPLE], reward) for one, reward in zip(extras, rewards, strict=True)]
        so_far = rlrun_reward.settle(so_far + results, step_size if is_training else 0)
        for index, final in enumerate(so_far[-len(results) :]):
            if results[index].failure:
                value, given = final.reward if is_training else final.score, rewards[index]
                rewards[index] = [0.0] * (len(given) - 1) + [value] if isinstance(given, list) else value
        if is_training:
            trainer.all_metrics["reward/avg_env_score"] = fmean(result.score for result in so_far)
        return output

    trainer.generator.generate = generate_and_settle


def _result(sample: str, reward: float | list[float]) -> Any:
    """Return a sample's result. `reward` is what SkyRL would train on, which includes the penalty."""
    total = sum(reward) if isinstance(reward, list) else reward
    graded = _graded.pop(sample, None)
    if graded is None:
        return rlrun_reward.Result(total, total)
    failure = graded.failure and graded.failure._replace(penalty=graded.score - total)
    return rlrun_reward.Result(graded.score, total, failure=failure)
