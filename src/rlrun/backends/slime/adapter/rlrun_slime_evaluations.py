"""slime's `--custom-eval-rollout-log-function-path`: each evaluation as a line of JSON in the run folder.

The log is not enough. It numbers the evaluations before and after the first rollout alike, and the last one is
printed so close to the exit that Ray may not pass it on.
"""

from __future__ import annotations

import importlib
import json
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import rlrun_slime_samples

FILE = Path(__file__).parents[1] / "slime-evaluations.jsonl"


def record(rollout_id: int, args: Any, data: Mapping[str, Any], extra_metrics: Any = None) -> bool:
    # Each attempt starts without the file.
    is_before_training = rollout_id == 0 and not FILE.exists()
    return record_after_rollout(-1 if is_before_training else rollout_id, args, data)


def record_after_rollout(rollout_id: int, args: Any, data: Mapping[str, Any], extra_metrics: Any = None) -> bool:
    """Record the evaluation after a rollout. This is the hook of a run that does not evaluate before training."""
    if rlrun_slime_samples.has_run_reward(args):
        for results in data.values():
            results["rewards"] = importlib.import_module("rlrun_slime_reward").settle(results["samples"])
    rlrun_slime_samples.record_evaluation(rollout_id + 1, args, data)
    rewards = {f"eval/{name}": fmean(results["rewards"]) for name, results in data.items()}
    with FILE.open("a") as file:
        file.write(json.dumps({"step": rollout_id + 1, **rewards}) + "\n")
    return False  # slime then logs it too.
