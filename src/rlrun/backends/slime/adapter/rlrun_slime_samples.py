"""Hands slime's samples to the sample log. One hook is given the dropped groups too, and another the step."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import rlrun_samples

_REWARD_MODULE = "rlrun_slime_reward"
_FINISHES = {"truncated": "length", "aborted": "error", "failed": "error"}
_drawn: list[list[Any]] = []


def note_drawn(args: Any, groups: Sequence[Sequence[Any]], data_source: object) -> None:
    """This is slime's `--rollout-all-samples-process-path`."""
    _drawn[:] = map(flattened, groups)


def record(rollout_id: int, args: Any, samples: Sequence[Any], *_: object) -> bool:
    """This is slime's `--custom-rollout-log-function-path`. Another rollout function shows only what it keeps."""
    with rlrun_samples.harmless():
        by_group = itertools.groupby(flattened(samples), key=lambda sample: sample.group_index)
        groups, _drawn[:] = list(_drawn) or [list(group) for _, group in by_group], []
        rlrun_samples.record(rollout_id + 1, [_group(args, group, args.reward_key) for group in groups])
    return False  # slime then logs it too.


def record_evaluation(step: int, args: Any, data: Mapping[str, Any]) -> None:
    with rlrun_samples.harmless():
        sizes = {one.name: one.n_samples_per_eval_prompt for one in getattr(args, "eval_datasets", ())}
        groups, key = [], args.eval_reward_key or args.reward_key
        for name, results in data.items():
            size = sizes.get(name) or args.n_samples_per_eval_prompt
            for _, group in itertools.groupby(results["samples"], key=lambda sample: sample.index // size):
                groups.append(_group(args, group, key, name))
        rlrun_samples.record(step, groups, "eval")


def flattened(samples: Iterable[Any]) -> list[Any]:
    """A generator that fans out gives a list in the place of a sample."""
    return [one for sample in samples for one in (flattened(sample) if isinstance(sample, list) else [sample])]


def has_run_reward(args: Any) -> bool:
    return (args.custom_rm_path or "").startswith(_REWARD_MODULE)


def _group(args: Any, samples: Iterable[Any], key: str | None, source: str = "") -> list[Any]:
    return [_sample(args, sample, key, source) for sample in samples if sample.reward is not None]


def _sample(args: Any, sample: Any, key: str | None, source: str) -> Any:
    ending = sample.response_length, _FINISHES.get(sample.status.value, "stop")
    if has_run_reward(args) and "raw_reward" in sample.metadata:
        result = importlib.import_module(_REWARD_MODULE).result_of(sample)
        if transcript := sample.metadata.get("transcript"):
            return rlrun_samples.played(result, sample.label, transcript)
        return rlrun_samples.graded(result, sample.label, sample.response, *ending)
    given = sample.reward if isinstance(sample.reward, dict) else {}
    parts = {name: float(value) for name, value in given.items() if name != key and isinstance(value, int | float)}
    metadata: dict[str, Any] = sample.metadata or {}
    score = float(metadata["raw_reward"] if "raw_reward" in metadata else given[key] if key else sample.reward)
    prompt = sample.prompt if isinstance(sample.prompt, str) else str(sample.prompt[-1]["content"])
    return rlrun_samples.Sample(prompt, sample.response, score, *ending, sample.label, parts, source=source)
