"""Gathers the batches of SkyRL's generator for the sample log. A step or an evaluation may take several."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import rlrun_samples

_FINISHES = {"length": "length", "error": "error", "abort": "error"}


def is_training(batch: Mapping[str, Any]) -> bool:
    return getattr(batch.get("batch_metadata"), "training_phase", "train") == "train"


def total(reward: float | list[float]) -> float:
    return float(sum(reward) if isinstance(reward, list) else reward)


def length_and_finish(output: Mapping[str, Any], index: int) -> tuple[int, str]:
    reasons = output.get("stop_reasons")
    return len(output["response_ids"][index]), _FINISHES.get(reasons[index], "stop") if reasons else "stop"


class Drawn:
    """The groups that have been drawn and not yet logged."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._logged_step = trainer, 0
        self._groups: dict[bool, list[Sequence[Any]]] = {True: [], False: []}

    def add(self, batch: Mapping[str, Any], samples: Sequence[Any]) -> None:
        config = self._trainer.cfg.generator
        size = config.n_samples_per_prompt if is_training(batch) else config.eval_n_samples_per_prompt
        self._groups[is_training(batch)] += [samples[first : first + size] for first in range(0, len(samples), size)]

    def add_own_grades(self) -> None:
        """Follow a generator whose envs are SkyRL's or the user's."""
        generate = self._trainer.generator.generate

        @functools.wraps(generate)
        async def generate_and_add(batch: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
            output = await generate(batch, *args, **kwargs)
            with rlrun_samples.harmless():
                is_last = output.get("is_last_step") or [True] * len(output["rewards"])
                ends = [index for index, is_end in enumerate(is_last) if is_end]
                given = zip(batch["prompts"], batch["env_extras"], ends, strict=True)
                self.add(batch, [self._sample(output, *one) for one in given])
            return output

        self._trainer.generator.generate = generate_and_add

    def record_step(self, step: int) -> None:
        if step != self._logged_step:  # An asynchronous trainer's later samples belong to its next step.
            rlrun_samples.record(step, self._groups[True])
            self._groups[True], self._logged_step = [], step

    def record_evaluation(self, step: int, *, is_wanted: bool) -> None:
        rlrun_samples.record(step, self._groups[False] if is_wanted else [], "eval")
        self._groups[False] = []

    def _sample(self, output: Mapping[str, Any], chat: Any, extras: Mapping[str, Any], index: int) -> Any:
        decode = self._trainer.tokenizer.decode
        of_env = output["env_metrics"][index] if output.get("env_metrics") else {}
        return rlrun_samples.Sample(
            str(chat[-1]["content"]),
            functools.partial(decode, output["response_ids"][index], skip_special_tokens=True),
            total(output["rewards"][index]),
            *length_and_finish(output, index),
            answer=(extras.get("reward_spec") or extras.get("reward_model") or {}).get("ground_truth"),
            parts={name: float(value) for name, value in of_env.items() if isinstance(value, int | float)},
            source=str(extras.get("data_source") or ""),
        )
