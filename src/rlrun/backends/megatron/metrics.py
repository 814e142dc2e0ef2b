"""Megatron's numbers, from the file that the entry script keeps. It counts optimiser updates."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun.backends.megatron.versions import version_of
from rlrun.config.schema import Run
from rlrun.runtime.feed import Feed

FILE = "megatron-metrics.jsonl"

_PREFERRED = {"eval_reward": "aime_eval_mean_pass_at_1"}
"""AIME, where Megatron's envs evaluate on it beside their own rows."""


def feeds(run: Run) -> Iterator[Feed]:
    for names in (_PREFERRED, version_of(run).metrics):
        yield Feed(names, file=FILE, units_per_step=run.algorithm.updates_per_step, summed=("clip_fraction",))
