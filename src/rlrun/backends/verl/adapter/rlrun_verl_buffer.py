"""Resolves the failed rewards of each batch that verl's trainer takes from its replay buffer."""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

# verl loads this file by its path.
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

import rlrun_samples
import rlrun_verl
import rlrun_verl_samples
import transfer_queue
from verl.utils.tensordict_utils import list_of_dict_to_tensordict


def extended_replay_buffer(refill_fn: Any, **_: object) -> Any:
    """Build the replay buffer for verl's own trainer, which `rlrun_verl_trainer` extends through the same hook."""
    importlib.import_module("rlrun_verl_trainer").extend(refill_fn.__self__)
    return replay_buffer(refill_fn)


def replay_buffer(refill_fn: Any, **_: object) -> Any:
    """Build the buffer that the trainer would have built, but resolving failed rewards. This is a `custom_sampler`."""
    return rlrun_verl_samples.logging_buffer(refill_fn.__self__, _settle)


def _settle(partition: str, kept: Sequence[Any], dropped: Sequence[Any]) -> list[Any]:
    drawn = [*kept, *dropped]
    dicts, rewards = [one.given for one in drawn], [float(one.rewards.sum()) for one in drawn]
    results = rlrun_verl.settle(dicts, rewards, lambda index: _call_of(drawn[index]))
    changed = {}
    for rollout, result in zip(kept, results, strict=False):
        if rollout.given.get("failure"):
            scores = rollout.rewards.clone()
            scores[-1] = result.reward
            extra = rollout.extra | {"reward_extra_info": rollout.given | rlrun_verl.as_dict(result)}
            changed[rollout.key] = {"rm_scores": scores, "extra_fields": extra}
    if changed:
        fields = list_of_dict_to_tensordict(list(changed.values()))
        transfer_queue.kv_batch_put(keys=list(changed), partition_id=partition, fields=fields)
    return [_sample(one, result) for one, result in zip(drawn, results, strict=True)]


def _call_of(rollout: Any) -> tuple[str, str]:
    transcript = rollout.extra.get("transcript")
    return json.loads(transcript)["response"] if transcript else rollout.response(), rollout.ground_truth


def _sample(rollout: Any, result: Any) -> Any:
    if transcript := rollout.extra.get("transcript"):
        return rlrun_samples.played(result, rollout.ground_truth, json.loads(transcript))
    return rlrun_samples.graded(result, rollout.ground_truth, rollout.response, rollout.tokens, rollout.finish)
