"""Copies what Megatron tells TensorBoard into a JSON Lines file in the run folder.

Its log has no reward, rounds the rest, and leaves out a negative loss. Only the last rank makes a writer.
"""

from __future__ import annotations

import functools
import json
import sys
import types
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

FILE = Path(__file__).parents[1] / "megatron-metrics.jsonl"

_OF_AN_UPDATE = ("lm loss", "rl/kl_term", "grad-norm", "learning-rate")
_REPORT = "write_to_tensorboard"
_CLIPPED = ("rl/truncated_from_above", "rl/truncated_from_below")


class _NoTensorBoard:
    """Where TensorBoard is not installed, Megatron would report nothing at all."""

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = add_scalar = _ignore

    def __getattr__(self, name: str) -> Callable[..., None]:
        return self._ignore


class _Recording:
    """Goes before a SummaryWriter."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._of_rollouts: dict[str, float] = {}
        self._clipped: dict[str, float] = {}
        self._watch_rollouts()
        _report_every_evaluation()

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int = 0, *args: Any, **kwargs: Any) -> None:
        super().add_scalar(tag, scalar_value, global_step, *args, **kwargs)  # type: ignore[misc]
        if tag == "mean_reward":  # It comes before its update, under the number of the one before.
            _write(global_step + 1, {tag: float(scalar_value), **self._of_rollouts})
        elif tag in _OF_AN_UPDATE or "_eval_mean_" in tag:
            _write(global_step, {tag: float(scalar_value)})
        elif tag in _CLIPPED:
            self._clipped[tag] = float(scalar_value)
            if len(self._clipped) == len(_CLIPPED):
                _write(global_step, self._clipped)
                self._clipped = {}

    def _watch_rollouts(self) -> None:
        """TensorBoard is told neither the responses' lengths nor the scores before a penalty."""
        loop: Any = sys.modules.get("megatron.rl.rl_utils")
        if (collect := getattr(loop, "get_environment_rollouts", None)) is None:
            return

        @functools.wraps(collect)
        def collect_and_measure(*args: Any, **kwargs: Any) -> Any:
            collected = collect(*args, **kwargs)
            try:
                self._of_rollouts = _measure([rollout for group in collected[0] for rollout in group])
            except (AttributeError, LookupError, TypeError, ValueError) as problem:  # Another version's rollouts.
                self._of_rollouts = {}
                print(f"rlrun cannot measure these rollouts: {problem!r}", file=sys.stderr)
            return collected

        loop.get_environment_rollouts = collect_and_measure


def install() -> None:
    module: Any
    try:
        import torch.utils.tensorboard as module
    except ImportError:
        module = sys.modules["torch.utils.tensorboard"] = types.ModuleType("torch.utils.tensorboard")
        module.SummaryWriter = _NoTensorBoard
    module.SummaryWriter = type("SummaryWriter", (_Recording, module.SummaryWriter), {})


def _report_every_evaluation() -> None:
    """Under --skip-train, Megatron keeps its evaluation from TensorBoard."""
    loop: Any = sys.modules.get("megatron.rl.rl_utils")
    if evaluate := getattr(loop, "evaluate_and_print_results_rl", None):

        @functools.wraps(evaluate)
        def evaluate_and_report(*args: Any, **kwargs: Any) -> Any:
            return evaluate(*args, **kwargs | {_REPORT: True} if _REPORT in kwargs else kwargs)

        loop.evaluate_and_print_results_rl = evaluate_and_report


def _measure(rollouts: list[Any]) -> dict[str, float]:
    masks = [rollout.generation_mask for rollout in rollouts if rollout.trajectory]
    measured = {"response_tokens": fmean(sum(map(sum, turns)) for turns in masks)}
    if all(hasattr(rollout, "score") for rollout in rollouts):
        measured["mean_score"] = fmean(rollout.score for rollout in rollouts)
    return measured


def _write(update: int, values: dict[str, float]) -> None:
    try:
        with FILE.open("a") as file:
            file.write(json.dumps({"step": int(update), **values}) + "\n")
    except OSError as problem:  # Not worth the run.
        print(f"rlrun cannot record the metrics of update {update}: {problem}", file=sys.stderr)
