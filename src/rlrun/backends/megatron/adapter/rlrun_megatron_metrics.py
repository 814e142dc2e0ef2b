"""Copies what Megatron tells TensorBoard into a JSON Lines file in the run folder.

Its log has no reward, rounds the rest, and leaves out a negative loss. Only the last rank makes a writer.
"""

from __future__ import annotations

import json
import sys
import types
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from rlrun_megatron_hooks import LOOP, Hook, MegatronChangedError, arguments, around

FILE = Path(__file__).parents[1] / "megatron-metrics.jsonl"

_OF_AN_UPDATE = ("lm loss", "rl/kl_term", "grad-norm")
_CLIPPED = ("rl/truncated_from_above", "rl/truncated_from_below")

_of_rollouts: dict[str, float] = {}
_of_update: dict[str, float] = {}
_gaps: list[tuple[float, int]] = []
"""Sums of log-probability gaps, each with its number of tokens."""
_evaluated: set[int] = set()


class _NoTensorBoard:
    """A stub SummaryWriter. Without TensorBoard installed, Megatron would report nothing at all."""

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = add_scalar = _ignore

    def __getattr__(self, name: str) -> Callable[..., None]:
        return self._ignore


class _Recording:
    """A mixin for SummaryWriter that also writes the scalars to the metrics file."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._clipped: dict[str, float] = {}

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int = 0, *args: Any, **kwargs: Any) -> None:
        super().add_scalar(tag, scalar_value, global_step, *args, **kwargs)  # type: ignore[misc]
        if tag == "mean_reward":  # It comes before its update, under the number of the one before.
            if not _of_rollouts:
                raise MegatronChangedError("whose loop does not call get_environment_rollouts")
            _write(global_step + 1, {tag: float(scalar_value), **_of_rollouts})
        elif tag in _OF_AN_UPDATE or "_eval_mean_" in tag:
            _write(global_step, {tag: float(scalar_value)})
        elif tag == "learning-rate":
            _write(global_step, {tag: _of_update.get(tag, float(scalar_value))})
        elif tag in _CLIPPED:
            self._clipped[tag] = float(scalar_value)
            if len(self._clipped) == len(_CLIPPED):
                _write(global_step, self._clipped)
                self._clipped = {}


def install() -> None:
    module: Any
    try:
        import torch.utils.tensorboard as module
    except ImportError:
        module = sys.modules["torch.utils.tensorboard"] = types.ModuleType("torch.utils.tensorboard")
        module.SummaryWriter = _NoTensorBoard
    module.SummaryWriter = type("SummaryWriter", (_Recording, module.SummaryWriter), {})


@around(f"{LOOP}:get_environment_rollouts")
def _measure_rollouts(collect: Hook, *args: Any, **kwargs: Any) -> Any:
    """Record the responses' lengths, which TensorBoard is not given."""
    collected = collect(*args, **kwargs)
    rollouts = [rollout for group in collected[0] for rollout in group]
    masks = [rollout.generation_mask for rollout in rollouts if getattr(rollout, "generation_mask", None)]
    _of_rollouts.clear()
    _of_rollouts["samples"] = len(rollouts)
    if masks:
        _of_rollouts["response_tokens"] = fmean(sum(map(sum, turns)) for turns in masks)
    return collected


@around(f"{LOOP}:update_inference_logprobs_group_stats")
def _measure_gap(compare: Hook, *args: Any, **kwargs: Any) -> Any:
    """Measure the log-probability gap. Megatron compares one rank's probabilities, hiding gaps on unlikely tokens."""
    given = arguments(compare, args, kwargs)
    gaps = (given["old_logprobs"].float() - given["inference_logprobs"].float())[given["mask"]].abs()
    _gaps.append((gaps.sum().item(), len(gaps)))
    return compare(*args, **kwargs)


@around(f"{LOOP}:prepare_data_for_update")
def _gather_gaps(prepare: Hook, *args: Any, **kwargs: Any) -> Any:
    """Average the gap over all ranks. Each replica has its own samples, and as many ranks as any other."""
    _gaps.clear()
    prepared = prepare(*args, **kwargs)
    of_ranks: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(of_ranks, _gaps)
    parts = [part for gaps in of_ranks for part in gaps]
    if tokens := sum(count for _, count in parts):
        _of_rollouts["logprob_gap"] = sum(total for total, _ in parts) / tokens
    return prepared


@around("megatron.training.training:train_step")
def _note_learning_rate(step: Hook, *args: Any, **kwargs: Any) -> Any:
    """Record an update's learning rate. Megatron reports it only after stepping the scheduler."""
    groups = arguments(step, args, kwargs)["optimizer"].param_groups
    _of_update["learning-rate"] = max((float(group["lr"]) for group in groups), default=0.0)
    return step(*args, **kwargs)


@around(f"{LOOP}:evaluate_and_print_results_rl")
def _report_each_evaluation_once(evaluate: Hook, *args: Any, **kwargs: Any) -> None:
    """Log each evaluation once. Megatron repeats the last, and under --skip-train keeps it from TensorBoard."""
    given = arguments(evaluate, args, kwargs)
    if given["iteration"] not in _evaluated:
        _evaluated.add(given["iteration"])
        evaluate(**given | {"write_to_tensorboard": True})


def _write(update: int, values: dict[str, float]) -> None:
    try:
        with FILE.open("a") as file:
            file.write(json.dumps({"step": int(update), **values}) + "\n")
    except OSError as problem:  # Not worth failing the run for.
        print(f"rlrun cannot record the metrics of update {update}: {problem}", file=sys.stderr)
