"""The GPU counts and token limits that SkyRL wants spelt out, derived from a Run."""

from __future__ import annotations

from typing import NamedTuple

from rlrun.backends.mapping import within_context
from rlrun.backends.skyrl.dialects import ENGINE, dialect_of
from rlrun.config.schema import Run


class Placement(NamedTuple):
    nodes: int
    gpus_per_node: int


class Lengths(NamedTuple):
    """None where the Run neither gives nor implies a limit."""

    prompt: int | None
    response: int | None
    """Of one turn."""
    context: int | None
    """The longest conversation after which another turn starts."""


def placement(run: Run) -> Placement:
    """Where the policy trains: on whole nodes, or on a part of one."""
    per_node = max(1, min(run.training_gpus, run.hardware.gpus_per_node))
    return Placement(max(1, run.training_gpus // per_node), per_node)


def lengths(run: Run) -> Lengths:
    rollout, total = run.rollout, run.rollout.max_total_tokens

    def rest(part: int | None) -> int | None:
        return total - part if total and part and part < total else None

    prompt = rollout.max_prompt_tokens or rest(rollout.max_response_tokens)
    response = rollout.max_response_tokens or rest(rollout.max_prompt_tokens)
    return Lengths(prompt, response, prompt if rollout.max_turns == 1 else rest(response))


def window_key(run: Run) -> str:
    return dialect_of(run).name_of(f"{ENGINE}.engine_init_kwargs.max_model_len")


def engine_window(run: Run) -> int | None:
    """What rlrun holds vLLM to. Another entry point's generator may not keep to the limits, and keeps all its room."""
    _, response, context = lengths(run)
    if not (response and context) or run.rollout.engine == "sglang" or run.backend.entrypoint:
        return None
    return within_context(run, context + response)
