"""Hands each step's and each evaluation's samples to the sample log, on rank 0."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from rlrun_megatron_hooks import LOOP, Hook, arguments, around

dropped: list[list[Any]] = []
"""The groups of rollouts that Megatron has filtered out of this step. rlrun's agent adds them."""
_evaluated_update = 0


@around(f"{LOOP}:get_environment_rollouts")
def _record_rollouts(collect: Hook, *args: Any, **kwargs: Any) -> Any:
    import rlrun_samples  # The doctor imports this file too, outside any run.
    from megatron.training import get_args

    collected = collect(*args, **kwargs)
    if torch.distributed.get_rank() == 0:
        with rlrun_samples.harmless():
            drawn = [*collected[0], *dropped]
            groups = [[_sample(one) for one in group if not getattr(one, "is_placeholder", False)] for group in drawn]
            rlrun_samples.record(step_of(get_args().curr_iteration + 1), groups)
    dropped.clear()
    return collected


@around(f"{LOOP}:evaluate_and_print_results_rl")
def _note_update(evaluate: Hook, *args: Any, **kwargs: Any) -> Any:
    global _evaluated_update
    _evaluated_update = arguments(evaluate, args, kwargs)["iteration"]
    return evaluate(*args, **kwargs)


def record_evaluation(results: Sequence[Any], size: int) -> None:
    import rlrun_samples

    samples = list(map(_sample, results))
    groups = [samples[first : first + size] for first in range(0, len(samples), size)]
    rlrun_samples.record(step_of(_evaluated_update), groups, "eval")


def step_of(update: int) -> int:
    from megatron.training import get_args

    args = get_args()
    minibatches = args.grpo_prompts_per_step * args.grpo_group_size // args.global_batch_size
    return math.ceil(update / (args.grpo_iterations * minibatches))


def _sample(rollout: Any) -> Any:
    import rlrun_samples
    from megatron.training import get_tokenizer

    if hasattr(rollout, "grade"):  # It is from rlrun's agent.
        import rlrun_reward

        result = rlrun_reward.Result.of(*rollout.grade)
        if played := getattr(rollout, "played", None):
            return rlrun_samples.played(result, *played)
        return rlrun_samples.graded(result, *rollout.call)
    # The last turn holds the whole episode.
    tokenizer, tokens, start = get_tokenizer(), rollout.trajectory[-1], rollout.generation_mask[0].count(False)
    texts = (functools.partial(tokenizer.detokenize, part) for part in (tokens[:start], tokens[start:]))
    length, finish = sum(map(sum, rollout.generation_mask)), "stop" if tokens[-1] == tokenizer.eod else "length"
    return rlrun_samples.Sample(*texts, float(rollout.reward), length, finish, source=rollout.env_id or "")
