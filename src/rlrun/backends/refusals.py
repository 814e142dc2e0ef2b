"""Refusals that several frameworks share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rlrun.config.keys import DEFAULTS
from rlrun.config.overrides import spell
from rlrun.config.schema import Run
from rlrun.findings import Finding, error

OVERLONG_KEYS = ("algorithm.overlong_fraction", "algorithm.overlong_penalty")


def beyond_own_graders(run: Run, keys: Iterable[str], graders: str) -> Iterator[Finding]:
    """For settings that rlrun's adapter applies, in a run that a framework's own `graders` grade."""
    for key in keys:
        if run.value(key) != DEFAULTS[key]:
            message = (
                f"{graders} cannot apply {key}={spell(run.value(key))}. Use {key}={spell(DEFAULTS[key])}, "
                "or let rlrun grade: env.reward=math, or env.reward=FILE.py:FUNCTION."
            )
            yield error("unsupported", message, key)


def needs_cuda(run: Run, title: str, hardware: str = "1x8h100") -> Iterator[Finding]:
    if run.hardware.device != "cuda":
        message = f"{title} needs CUDA GPUs, and hardware={run.hardware.name} has none. Try hardware={hardware}."
        yield error("needs-cuda", message, "hardware.gpus_per_node")
