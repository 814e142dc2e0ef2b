"""Resolves the failed rewards of each batch that verl's trainer takes from its replay buffer."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any

# verl loads this file by its path.
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

import rlrun_verl
import transfer_queue
from verl.utils.tensordict_utils import list_of_dict_to_tensordict


def extended_replay_buffer(refill_fn: Any, **_: object) -> Any:
    """Build the replay buffer for verl's own trainer, which `rlrun_verl_trainer` extends through the same hook."""
    importlib.import_module("rlrun_verl_trainer").extend(refill_fn.__self__)
    return replay_buffer(refill_fn)


def replay_buffer(refill_fn: Any, **_: object) -> Any:
    """Build the buffer that the trainer would have built, but resolving failed rewards. This is a `custom_sampler`."""
    trainer = refill_fn.__self__
    trainer.config.trainer.v1.sampler.custom_sampler.path = None
    buffer = trainer._build_replay_buffer()
    sample = buffer.sample

    @functools.wraps(sample)
    def sample_and_settle(*args: Any, **kwargs: Any) -> Any:
        batch, metrics = sample(*args, **kwargs)
        if batch.keys:
            _settle(batch.keys, batch.partition_id, trainer.tokenizer)
        return batch, metrics

    buffer.sample = sample_and_settle
    return buffer


def _settle(keys: list[str], partition: str, tokenizer: Any) -> None:
    def read(name: str) -> list[Any]:
        column = transfer_queue.kv_batch_get(keys=keys, partition_id=partition, select_fields=[name])[name]
        return [getattr(value, "data", value) for value in column]

    extras = read("extra_fields")
    dicts = [extra.get("reward_extra_info", {}) for extra in extras]
    if not any(given.get("failure") for given in dicts):
        return
    rewards, responses, rows = read("rm_scores"), read("responses"), read("reward_model")

    def call_of(index: int) -> tuple[str, str]:
        return tokenizer.decode(responses[index], skip_special_tokens=True), rows[index]["ground_truth"]

    settled, fields = rlrun_verl.settle(dicts, [float(one.sum()) for one in rewards], call_of), []
    for index, result in settled.items():
        scores = rewards[index].clone()
        scores[-1] = result.reward
        extra = extras[index] | {"reward_extra_info": dicts[index] | rlrun_verl.as_dict(result)}
        fields.append({"rm_scores": scores, "extra_fields": extra})
    changed = [keys[index] for index in settled]
    transfer_queue.kv_batch_put(keys=changed, partition_id=partition, fields=list_of_dict_to_tensordict(fields))
