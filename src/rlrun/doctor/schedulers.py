"""Whether each cluster would take a job with the site's settings."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun import launch
from rlrun.doctor.checkup import Check, Checkup, about
from rlrun.findings import RlrunError
from rlrun.launch.base import Scheduler


def checks(checkup: Checkup) -> Iterator[Check]:
    for name, scheduler in launch.SCHEDULERS.items():
        try:
            check = _check(checkup, name, scheduler)
        except RlrunError as problem:
            check = Check(scheduler.title, "takes no job", problem.findings)
        is_wanted = checkup.site.content.launchers.get(name)
        yield (
            check
            if check.is_ok or is_wanted
            else Check(scheduler.title, f"{check.summary}, and is not in the site file")
        )


def _check(checkup: Checkup, name: str, scheduler: Scheduler) -> Check:
    planned = checkup.plan(f"launcher={name}")
    findings = about(planned, "launcher.")
    if not (unusable := Check(scheduler.title, "is not set up", findings)).is_ok:
        return unusable
    # Some partitions take only jobs with GPUs, and some clusters have none.
    try:
        scheduler.batches([checkup.plan(f"launcher={name}", "hardware=1gpu").job])
    except RlrunError:
        scheduler.batches([planned.job])
        return Check(scheduler.title, "would take a job on a CPU, but none with a GPU", findings)
    return Check(scheduler.title, "would take a job", findings)
