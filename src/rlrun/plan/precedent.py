"""Estimating a run's GPU-hours from earlier runs of the same shape."""

from __future__ import annotations

import contextlib
import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import cache, reduce
from pathlib import Path
from typing import Any, NamedTuple

from rlrun.config.schema import Run
from rlrun.runtime import metrics
from rlrun.runtime.duration import HOUR
from rlrun.runtime.state import read_state, seconds_held
from rlrun.store.folder import find_runs
from rlrun.store.layout import RECORD_FILE

_SHAPE = (
    *("backend.name", "backend.engine", "model.name", "model.path", "model.lora.rank"),
    *("hardware.nodes", "hardware.gpus_per_node", "hardware.gpu", "env.name", "env.train_data"),
    *("algorithm.prompts_per_step", "algorithm.group_size", "algorithm.passes", "algorithm.dynamic_sampling"),
    *("rollout.max_response_tokens", "rollout.max_total_tokens"),
)
_NEWEST = 200


class Rate(NamedTuple):
    """What a step has cost in earlier runs, with their start-ups, evaluations and saves."""

    gpu_hours: float
    runs: int


class Precedents:
    """The rates of the newest runs under a root, each root read once."""

    def __init__(self) -> None:
        self._under = cache(_rates_under)

    def rate(self, run: Run) -> Rate | None:
        rates = self._under(run.run.root) if run.hardware.gpus else {}
        own = rates.get(_shape(run.value)) if rates else None
        return Rate(statistics.median(own), len(own)) if own else None


def _rates_under(root: str) -> dict[str, list[float]]:
    rates, folders = defaultdict(list), []
    with contextlib.suppress(OSError):
        folders = find_runs(Path(root))[-_NEWEST:]
    for folder in folders:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            state, steps = read_state(folder.path), (metrics.last_row(folder.path) or {}).get("step")
            # A failed run may have hung for hours, and a live one has had little but its start-up.
            if state.state in ("done", "stopped") and steps and (seconds := seconds_held(folder.path, state)):
                config = json.loads((folder.path / RECORD_FILE).read_bytes())["config"]
                gpus = config["hardware"]["nodes"] * config["hardware"]["gpus_per_node"]
                rates[_recorded_shape(config)].append(seconds * gpus / HOUR / steps)
    return rates


def _recorded_shape(config: dict[str, Any]) -> str:
    return _shape(lambda key: reduce(lambda section, name: section[name], key.split("."), config))


def _shape(value: Callable[[str], Any]) -> str:
    return json.dumps([value(key) for key in _SHAPE], default=lambda section: section.model_dump())
