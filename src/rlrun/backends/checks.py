"""Refusals that several frameworks share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rlrun.config.keys import DEFAULTS
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, note

OVERLONG_KEYS = ("algorithm.overlong_fraction", "algorithm.overlong_penalty")


def beyond_own_graders(run: Run, keys: Iterable[str], graders: str) -> Iterator[Finding]:
    """For settings that rlrun's adapter applies, in a run that a framework's own `graders` grade."""
    for key in keys:
        if run.value(key) != DEFAULTS[key]:
            message = (
                f"{graders} cannot apply {key}={format_value(run.value(key))}. Use "
                f"{key}={format_value(DEFAULTS[key])}, or let rlrun grade: env.reward=math, or "
                "env.reward=FILE.py:FUNCTION."
            )
            yield error("unsupported", message, key)


def hides_the_step(run: Run, key: str) -> Iterator[Finding]:
    """For a native key that takes the hook through which an adapter sees a whole step's rewards."""
    if not run.env.is_portable:
        return
    lost = "so the run stops only once a step's worth of calls have failed in a row"
    if run.env.failed_reward is None:
        message = (
            f"With {key}, rlrun cannot see a step's rewards together, {lost}, and a failed sample may rank above a "
            "graded one. Set env.failed_reward below any score."
        )
        yield error("unsupported", message, key, "env.failed_reward")
    else:
        message = f"With {key}, rlrun cannot see a step's rewards together, {lost}."
        yield note("failures-differ", message, key, "env.max_failure_rate")


def needs_cuda(run: Run, title: str, hardware: str = "1x8h100") -> Iterator[Finding]:
    if run.hardware.device != "cuda":
        message = f"{title} needs CUDA GPUs, and hardware={run.hardware.name} has none. Try hardware={hardware}."
        yield error("needs-cuda", message, "hardware.gpus_per_node")
