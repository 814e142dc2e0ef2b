"""What rlrun adds to SkyRL's trainer: its env, the overlong penalty, an exact length, samples and exact metrics.

Each addition wraps a method of the finished object, so that a subclass's overrides are inside it.
"""

from __future__ import annotations

import functools
import importlib
import json
import numbers
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlrun_skyrl_samples import Drawn, is_training, total

ENV_CLASS = "rlrun"
METRICS_PATH = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "skyrl-metrics.jsonl")
SPARE_EPOCHS = 30
"""Epochs allowed per step. An epoch has no step if a resumed run finds it used up, or dynamic sampling fills none."""


def extend(trainer_class: Any, options: Mapping[str, str]) -> None:
    if getattr(trainer_class, "has_rlrun_additions", False):
        return
    construct = trainer_class.__init__

    @functools.wraps(construct)
    def construct_and_extend(trainer: Any, *args: Any, **kwargs: Any) -> None:
        construct(trainer, *args, **kwargs)
        _extend(trainer, options)

    trainer_class.__init__, trainer_class.has_rlrun_additions = construct_and_extend, True


def _extend(trainer: Any, options: Mapping[str, str]) -> None:
    config = trainer.cfg
    drawn = Drawn(trainer)
    _record_metrics(trainer, drawn)
    has_reward_env = config.environment.env_class == ENV_CLASS
    if not has_reward_env:
        drawn.add_own_grades()
    if "OVERLONG_TOKENS" in options:
        limit = config.generator.sampling_params.max_generate_length
        _penalise(trainer.generator, limit, int(options["OVERLONG_TOKENS"]), float(options["OVERLONG_PENALTY"]))
    if has_reward_env:
        importlib.import_module("rlrun_skyrl_env").use(trainer, ENV_CLASS, drawn)
    if "EPISODES" in options:
        importlib.import_module("rlrun_skyrl_episodes").use(trainer.generator)
    if "IN_ORDER" in options and trainer.train_dataloader is not None:
        trainer.train_dataloader = _in_order(trainer.train_dataloader)
    _set_length(trainer, int(options.get("STEPS", 0)))
    _mend_marker(config.trainer.ckpt_path)
    _pass_over_flat_batches()


def _in_order(loader: Any) -> Any:
    """Build the loader again without its shuffle, which SkyRL has no key for."""
    kept = ("batch_size", "collate_fn", "drop_last", "num_workers", "persistent_workers", "multiprocessing_context")
    return type(loader)(loader.dataset, **{name: getattr(loader, name) for name in kept})


def _set_length(trainer: Any, steps: int) -> None:
    """Set the run's length in steps. SkyRL would lose an epoch if a run is resumed or extended at the end of one."""
    config = trainer.cfg.trainer
    if config.epochs == 0:
        # It only evaluates, but Megatron builds no schedule that is shorter than its warm-up.
        trainer.total_training_steps = config.policy.optimizer_config.num_warmup_steps + 1
        return
    has_cap = hasattr(config, "max_training_steps")
    steps = steps or (config.max_training_steps if has_cap else 0)
    if not steps and not config.algorithm.dynamic_sampling.type:
        steps = trainer.total_training_steps
    if not steps:
        return
    if has_cap:
        config.max_training_steps = steps
    else:
        _stop_after(trainer, steps)
    config.epochs, trainer.total_training_steps = SPARE_EPOCHS * steps, steps


def _mend_marker(folder: str) -> None:
    """Repair an empty marker, which SkyRL cannot resume from. It empties it before writing a finished save's step."""
    marker = Path(folder, "latest_ckpt_global_step.txt")
    if marker.exists() and not marker.read_text().strip():
        states = Path(folder).glob("global_step_*/trainer_state.pt")
        marker.write_text(str(max(int(state.parent.name.rpartition("_")[2]) for state in states)))


def _pass_over_flat_batches() -> None:
    """Draw again if dynamic sampling keeps nothing of a batch. SkyRL fails as it slices out no samples."""

    def filter_or_pass(collect: Any, output: Any, uids: list[str], config: Any, state: Any) -> Any:
        groups = set(uids)
        if len(uids) > len(groups) == len(set(zip(uids, map(total, output["rewards"]), strict=True))):
            return output, uids, True, state
        return collect(output, uids, config, state)

    for name in ("skyrl.train.utils.trainer_utils", "skyrl_train.utils.trainer_utils"):
        module: Any = sys.modules.get(name)
        if hasattr(module, "handle_filter_sampling"):
            module.handle_filter_sampling = functools.partial(filter_or_pass, module.handle_filter_sampling)


def _record_metrics(trainer: Any, drawn: Any) -> None:
    log, save = trainer.tracker.log, trainer.save_checkpoints

    def record_and_log(data: Mapping[str, Any], step: int, *args: Any, **kwargs: Any) -> Any:
        # Left out: the part of a step that a crash flushes, and an evaluation that only a restart caused.
        every, only_evaluates = trainer.cfg.trainer.eval_interval, trainer.cfg.trainer.epochs == 0
        is_due = only_evaluates or (every > 0 and step % every == 0)
        is_wanted = "trainer/global_step" in data or ("eval/all/avg_score" in data and is_due)
        if "trainer/global_step" in data:
            drawn.record_step(step)
        if "eval/all/avg_score" in data:
            drawn.record_evaluation(step, is_wanted=is_wanted)
        if is_wanted:
            _write(step, data)
        return log(data, step, *args, **kwargs)

    def record_and_save(*args: Any, **kwargs: Any) -> Any:
        # SkyRL logs a step only after saving and evaluating it. A run killed in between never repeats that step.
        if trainer.all_metrics:
            drawn.record_step(trainer.global_step)
            _write(trainer.global_step, {f"saving/{name}": value for name, value in trainer.all_metrics.items()})
        return save(*args, **kwargs)

    trainer.tracker.log, trainer.save_checkpoints = record_and_log, record_and_save


def _write(step: int, data: Mapping[str, Any]) -> None:
    values = {name: float(value) for name, value in data.items() if isinstance(value, numbers.Real)}
    with open(METRICS_PATH, "a") as file:
        file.write(json.dumps({"step": int(step), "data": values}) + "\n")


def _penalise(generator: Any, limit: int, buffer: int, greatest: float) -> None:
    """Apply the overlong penalty before dynamic sampling, which must see the rewards that are trained on."""
    generate = generator.generate

    @functools.wraps(generate)
    async def generate_and_penalise(batch: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        output = await generate(batch, *args, **kwargs)
        if is_training(batch):
            rewards = output["rewards"]
            for index, response in enumerate(output["response_ids"]):
                penalty = greatest * min(max(0, len(response) - (limit - buffer)), buffer) / buffer
                reward = rewards[index]
                rewards[index] = [*reward[:-1], reward[-1] - penalty] if isinstance(reward, list) else reward - penalty
        return output

    generator.generate = generate_and_penalise


def _stop_after(trainer: Any, steps: int) -> None:
    """Stop at a step. skyrl-train has no step cap, and numbers its final save after the step that would come next."""
    trainer.train_dataloader = _BatchesUpTo(trainer, steps)
    save, saved = trainer.save_checkpoints, None

    def save_once() -> None:
        nonlocal saved
        trainer.global_step = min(trainer.global_step, steps)
        if saved != trainer.global_step:
            saved = trainer.global_step
            save()

    trainer.save_checkpoints = save_once


class _BatchesUpTo:
    """The trainer's data loader, which has nothing more once the last step is done."""

    def __init__(self, trainer: Any, steps: int) -> None:
        self._loader, self._trainer, self._steps = trainer.train_dataloader, trainer, steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._trainer.global_step > self._steps:
            return
        for batch in self._loader:
            yield batch
            if self._trainer.global_step > self._steps:
                return
