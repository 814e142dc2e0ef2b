"""The site's limit on the GPU-hours that one command may ask for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rlrun.config.schema import Run
from rlrun.config.site import Site
from rlrun.findings import Finding, count, needs, note, warning
from rlrun.runtime.duration import seconds_in

_HOUR = 3_600


def gpu_hours(runs: Sequence[Run]) -> float:
    """GPUs x `launcher.time`. A run that has no time limit counts for nothing."""
    return sum(run.hardware.gpus * (seconds_in(run.launcher.time or "") or 0) for run in runs) / _HOUR


def in_figures(hours: float) -> str:
    return f"{hours:,.2f}".rstrip("0").rstrip(".")


def cost_in_words(runs: Sequence[Run]) -> str:
    gpus = sum(run.hardware.gpus for run in runs)
    if gpus and all(run.launcher.time for run in runs):
        return f"up to {in_figures(gpu_hours(runs))} GPU-hours"
    return f"{count(gpus, 'GPU-hour')} for each hour that a run takes" if gpus else "time, but no GPU-hours"


def check(runs: Sequence[Run], site: Site, *, yes: bool) -> Iterator[Finding]:
    """`runs` are those that are still to train."""
    limit = site.content.limits.gpu_hours
    if limit is None:
        return
    rule = f"the limit of {in_figures(limit)} GPU-hours (limits.gpu_hours in {site.path})"
    if (asked := gpu_hours(runs)) > limit:
        timed = [run for run in runs if run.hardware.gpus and run.launcher.time]
        shapes = {f" of {count(run.hardware.gpus, 'GPU')} for {run.launcher.time}" for run in timed}
        each = shapes.pop() if len(shapes) == 1 else ""
        message = f"{count(len(timed), 'run')}{each} would take up to {in_figures(asked)} GPU-hours, over {rule}."
        if yes:
            yield note("over-gpu-hours", f"{message} --yes allows it.", "launcher.time")
        else:
            fix = "Add --yes to go ahead, or ask for fewer runs or a shorter launcher.time."
            yield needs("over-gpu-hours", f"{message} {fix}", "launcher.time")
    elif untimed := [run for run in runs if run.hardware.gpus and not run.launcher.time]:
        gpus = sum(run.hardware.gpus for run in untimed)
        message = (
            f"Without launcher.time, {count(len(untimed), 'run')} on {count(gpus, 'GPU')} in all cannot be held to "
            f"{rule}, which {in_figures((limit - asked) / gpus)} hours each would reach. Add launcher.time=4h, or "
            "however long a run needs."
        )
        yield (note if yes else warning)("gpu-hours-unknown", message, "launcher.time")
