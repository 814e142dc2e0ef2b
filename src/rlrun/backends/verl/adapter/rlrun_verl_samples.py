"""Hands each step's and each evaluation's samples to the sample log, with the groups that verl's buffer drops."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import rlrun_samples
import transfer_queue

_FIELDS = ("prompts", "responses", "rm_scores", "extra_fields", "reward_model", "data_source")


class Rollout(NamedTuple):
    """One sample, as verl's queue holds it."""

    key: str
    prompt: Callable[[], str]
    response: Callable[[], str]
    tokens: int
    finish: str
    rewards: Any
    """One for each token."""
    extra: dict[str, Any]
    ground_truth: Any
    source: str

    @property
    def given(self) -> dict[str, Any]:
        """What the reward function returned."""
        return self.extra.get("reward_extra_info", {})


Grade = Callable[[str, Sequence[Rollout], Sequence[Rollout]], list[Any]]
"""From a partition, its kept rollouts and its dropped ones, a sample for each of both."""


def logging_buffer(trainer: Any, grade: Grade | None = None) -> Any:
    """Build the replay buffer that the trainer would have built, and follow it. Without `grade`, verl grades."""
    trainer.config.trainer.v1.sampler.custom_sampler.path = None
    buffer = trainer._build_replay_buffer()
    sample, clear = buffer.sample, buffer._clear_groups
    dropped: dict[str, list[Rollout]] = defaultdict(list)
    groups: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))

    def add(partition: str, keys: Sequence[str]) -> None:
        kept, others = _read(trainer, partition, keys), dropped.pop(partition, [])
        rollouts = [*kept, *others]
        samples = grade(partition, kept, others) if grade else [_as_graded(trainer, one) for one in rollouts]
        # A key is PROMPT_SESSION_INDEX, and a session's last output has its grade.
        by_key = sorted(zip(rollouts, samples, strict=True), key=lambda pair: int(pair[0].key.rpartition("_")[2]))
        for session, one in sorted({rollout.key.rpartition("_")[0]: one for rollout, one in by_key}.items()):
            groups[partition][session.rpartition("_")[0]].append(one)

    @functools.wraps(clear)
    def keep_and_clear(partition: str, prompts: set[str]) -> None:
        with rlrun_samples.harmless():
            keys = [key for key in buffer.partitions[partition] if key.split("_")[0] in prompts]
            dropped[partition] += _read(trainer, partition, keys)
        clear(partition, prompts)

    @functools.wraps(sample)
    def sample_and_add(*args: Any, **kwargs: Any) -> Any:
        batch, metrics = sample(*args, **kwargs)
        if grade:
            add(batch.partition_id, batch.keys)
        elif trainer.reward_loop_manager.reward_loop_worker_handles is not None:  # Or a reward model grades later.
            with rlrun_samples.harmless():
                add(batch.partition_id, batch.keys)
        return batch, metrics

    def then_record(work: Callable[..., Any], partition: str, split: str) -> Callable[..., Any]:
        @functools.wraps(work)
        def work_and_record(*args: Any, **kwargs: Any) -> Any:
            done = work(*args, **kwargs)
            rlrun_samples.record(trainer.global_steps, groups.pop(partition, {}).values(), split)
            return done

        return work_and_record

    buffer.sample, buffer._clear_groups = sample_and_add, keep_and_clear
    trainer.step = then_record(trainer.step, "train", "train")
    trainer._validate = then_record(trainer._validate, "val", "eval")
    return buffer


def _read(trainer: Any, partition: str, keys: Sequence[str]) -> list[Rollout]:
    if not keys:
        return []
    data = transfer_queue.kv_batch_get(keys=list(keys), partition_id=partition, select_fields=list(_FIELDS))
    columns = [[getattr(value, "data", value) for value in data[name]] for name in _FIELDS]
    decode, limits = trainer.tokenizer.decode, trainer.config.actor_rollout_ref.rollout
    rollouts = []
    for key, prompt, response, rewards, extra, row, source in zip(keys, *columns, strict=True):
        # verl's engines report a response that was cut off as "completed".
        room = min(limits.response_length, (limits.max_model_len or 2**62) - len(prompt))
        is_cut = len(response) >= room and int(response[-1]) != trainer.tokenizer.eos_token_id
        texts = (functools.partial(decode, tokens, skip_special_tokens=True) for tokens in (prompt, response))
        finish, answer = "length" if is_cut else "stop", row.get("ground_truth")
        rollouts.append(Rollout(key, next(texts), next(texts), len(response), finish, rewards, extra, answer, source))
    return rollouts


def _as_graded(trainer: Any, rollout: Rollout) -> Any:
    parts = {name: float(value) for name, value in rollout.given.items() if isinstance(value, int | float)}
    score = float(rollout.rewards.sum())
    if trainer.config.reward.reward_manager.name == "dapo":  # It has added the overlong penalty.
        score = parts.get("score", parts.get("acc", score))
    parts.pop("score", None)
    texts = rollout.prompt, rollout.response
    return rlrun_samples.Sample(
        *texts, score, rollout.tokens, rollout.finish, rollout.ground_truth, parts, source=str(rollout.source)
    )
