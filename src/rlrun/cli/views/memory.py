"""The memory estimate and the cost, as rows of a plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rlrun.memory.estimate import Estimate
from rlrun.plan.checks import site
from rlrun.plan.checks.memory import in_gib, itemised
from rlrun.plan.planner import PlannedRun

PARTS_SHOWN = 4


def rows(runs: Sequence[PlannedRun]) -> Iterator[tuple[str, str]]:
    """Of a sweep, the run that needs most stands for all."""
    if estimated := [(run.memory, run) for run in runs if run.memory]:
        found, run = max(estimated, key=lambda pair: (max(pair[0].loads.values(), default=0), _peak(pair[0])))
        lines = list(_lines(found, on_cpu=not run.job.run.hardware.gpus))
        which = f", for the fullest run, {run.job.id}" if any(other != found for other, _ in estimated) else ""
        rough = "" if found.is_counted_exactly else "rough "
        yield "memory", f"{rough}estimate in GiB{which}: {lines[0]}"
        yield from (("", line) for line in lines[1:])
    elif all(run.job.run.hardware.gpus and not run.job.run.model.architecture for run in runs):
        yield "memory", "no estimate: no config.json on this machine gives the model's shape"
    if len(runs) == 1 and runs[0].cost.gpu_hours:
        yield "cost", f"asks for {site.in_words([runs[0].cost])}; more if it meets its time limit"


def _peak(found: Estimate) -> int:
    return max(found.training_bytes, found.generating_bytes)


def _lines(found: Estimate, *, on_cpu: bool) -> Iterator[str]:
    checkpoint = f"{in_gib(found.checkpoint_bytes)} a checkpoint"
    if on_cpu:
        yield f"{in_gib(found.host_bytes)} of RAM, {checkpoint}"
        return
    capacity = f" of {in_gib(found.capacity)}" if found.capacity else ""
    yield f"{in_gib(_peak(found))}{capacity} a GPU, {in_gib(found.host_bytes)} or more of RAM a node, {checkpoint}"
    yield f"training {in_gib(found.training_bytes)}: {itemised(found.training, PARTS_SHOWN)}"
    yield f"generating {in_gib(found.generating_bytes)}: {itemised(found.generating, PARTS_SHOWN)}"
