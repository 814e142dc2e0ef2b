"""What rlrun adds to verl's trainer: mini-batches of whole groups, and two metrics.

verl has no hook for its trainer. It does ask a `custom_sampler` for its replay buffer, and passes it a bound method.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

# verl loads this file by its path.
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

import rlrun_verl_samples
from verl.trainer.ppo.v1 import trainer_base


def replay_buffer(refill_fn: Any, **_: object) -> Any:
    """Extend the trainer, and return the buffer that it would have built."""
    trainer = refill_fn.__self__
    extend(trainer)
    return rlrun_verl_samples.logging_buffer(trainer)


def extend(trainer: Any) -> None:
    _keep_groups_whole(trainer)
    _record_logprob_gap()
    _record_learning_rate(trainer)


def _keep_groups_whole(trainer: Any) -> None:
    """Sort each batch by prompt. verl orders samples as they finish, which puts short ones in the first mini-batch."""
    balance, workers = trainer._balance_batch, trainer.config.actor_rollout_ref

    @functools.wraps(balance)
    def sort_and_balance(batch: Any, *args: Any, **kwargs: Any) -> Any:
        keys = list(batch.keys)  # Each starts with its prompt's id.
        batch.reorder(sorted(range(len(keys)), key=keys.__getitem__))
        return balance(batch, *args, **kwargs)

    trainer._balance_batch = sort_and_balance
    size = workers.actor.ppo_mini_batch_size * workers.rollout.n
    partition = trainer_base.get_seqlen_balanced_partitions
    trainer_base.get_seqlen_balanced_partitions = functools.partial(_partition_each_minibatch, partition, size)


def _partition_each_minibatch(
    partition: Callable[..., list[list[int]]], size: int, workloads: Sequence[int], k_partitions: int, equal_size: bool
) -> list[list[int]]:
    """Give each rank an equal part of every mini-batch, since a rank cuts its own share into mini-batches."""
    if len(workloads) % size or size % k_partitions:
        return partition(workloads, k_partitions, equal_size)
    shares: list[list[int]] = [[] for _ in range(k_partitions)]
    for first in range(0, len(workloads), size):
        parts = partition(workloads[first : first + size], k_partitions, equal_size)
        for share, part in zip(shares, parts, strict=True):
            share += [first + index for index in part]
    return shares


def _record_logprob_gap() -> None:
    """Record the log-probability gap. verl's metric is of probabilities, which hides a mismatch on unlikely tokens."""
    measure = trainer_base.calculate_debug_metrics

    @functools.wraps(measure)
    def measure_with_gap(data: Any) -> dict[str, Any]:
        batch = data.batch
        gaps = (batch["rollout_log_probs"] - batch["old_log_probs"])[batch["response_mask"].bool()]
        return {**measure(data), "rlrun/logprob_gap": gaps.abs().mean().item()}

    trainer_base.calculate_debug_metrics = measure_with_gap


def _record_learning_rate(trainer: Any) -> None:
    """Record the learning rate that an update uses. verl reads it only after stepping the scheduler."""
    update = trainer._update_actor

    def rate_in(process: Any) -> float:
        (actor,) = (worker.actor for worker in process.worker_dict.values() if getattr(worker, "actor", None))
        return float(actor.engine.optimizer.param_groups[0]["lr"])

    @functools.wraps(update)
    def record_and_update(batch: Any, metrics: dict[str, Any]) -> Any:
        rate = trainer.actor_rollout_wg.execute_rank_zero_sync("__ray_call__", rate_in)
        batch = update(batch, metrics=metrics)
        metrics["actor/lr"] = rate
        return batch

    trainer._update_actor = record_and_update
