"""What a run needs from its launcher while it trains: its nodes, its deadline, its job's outcome, and requeueing."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import subprocess
import time
from typing import Literal

from rlrun.runtime.duration import seconds_in

JobOutcome = Literal["running", "evicted", "requeued", "cancelled", "unknown"]
"""An evicted job has met its time limit or been preempted, and SLURM will not bring it back by itself."""

_SHORTEST_MARGIN, _LONGEST_MARGIN = 30, 900
_LONGEST_CLEAN_UP, _LONGEST_OUTAGE = 90, 1800


def default_margin(limit_seconds: float) -> float:
    return min(max(limit_seconds / 10, _SHORTEST_MARGIN), _LONGEST_MARGIN)


class Allocation:
    """The deadline comes from asking, since SLURM's warning signal may come a minute early, or not at all."""

    def __init__(self, margin_seconds: int | None) -> None:
        job = os.environ
        # The last task of an array has the array's own id, which would mean all of its tasks.
        is_task = "SLURM_ARRAY_TASK_ID" in job
        self.id = f"{job['SLURM_ARRAY_JOB_ID']}_{job['SLURM_ARRAY_TASK_ID']}" if is_task else job["SLURM_JOB_ID"]
        self._restarts = int(job.get("SLURM_RESTART_COUNT", 0))
        self._chosen_margin = margin_seconds
        self._margin, self._end, self._closing = 0.0, math.inf, False
        self._next_question = 0.0
        self.limit: int | None = None
        """In seconds, if the job would get as long again after a requeue."""

    def is_closing(self, notice: float = 0.0) -> bool:
        """Whether it is time to save. `notice` is how long the trainer has been seen to need for that."""
        if time.monotonic() > self._next_question:
            self._ask_for_the_end()
        # The default allows for a save that has not been seen yet.
        margin = max(self._margin, notice) if self._chosen_margin else self._margin + notice
        if not self._closing and time.monotonic() > self._end - margin:
            self._ask_for_the_end()  # An administrator may have given it longer.
            self._closing = time.monotonic() > self._end - margin - 5
        return self._closing

    def close(self) -> None:
        """Give up the time that is left."""
        self._closing = True

    def ends_before(self, moment: float) -> bool:
        if moment > self._last_moment():
            self._ask_for_the_end()
        return moment > self._last_moment()

    def is_over(self) -> bool:
        """Whether there is only just time to clean up."""
        return self.is_closing() and time.monotonic() > self._last_moment()

    def _last_moment(self) -> float:
        return self._end - min(self._margin / 4, _LONGEST_CLEAN_UP)

    def fate(self) -> JobOutcome:
        if not (job := self._show()):
            return "unknown"
        if int(job.get("Restarts", 0)) > self._restarts:
            return "requeued"
        was_preempted = job.get("PreemptTime", "None") != "None"
        if was_preempted or job.get("Reason") in ("TimeLimit", "NodeDown") or job.get("JobState") == "TIMEOUT":
            return "evicted"
        return "running" if job.get("JobState") == "RUNNING" else "cancelled"

    def requeue(self) -> bool:
        """Never a job that was cancelled, which this would bring back."""
        refusals, deadline = 0, time.monotonic() + _LONGEST_OUTAGE
        while has_scontrol() and refusals < 2 and time.monotonic() < deadline:
            if (fate := self.fate()) == "unknown":
                time.sleep(5)
            elif fate in ("requeued", "cancelled"):
                return fate == "requeued"
            elif _scontrol("requeue", self.id) is not None:
                return True
            else:
                refusals += 1
        return False

    def _ask_for_the_end(self) -> None:
        job = self._show()
        limit, spent = seconds_in(job.get("TimeLimit", "")), seconds_in(job.get("RunTime", ""))
        if limit and spent is not None:
            self._end, self._next_question = time.monotonic() + limit - spent, math.inf
            self._margin = min(self._chosen_margin or default_margin(limit), limit * 0.9)
            self.limit = None if seconds_in(job.get("TimeMin", "")) else limit
        elif not has_scontrol() and (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
            left = int(end) - time.time()
            self._end, self._next_question = time.monotonic() + left, math.inf
            self._margin = self._margin or min(self._chosen_margin or default_margin(left), left * 0.9)
        elif job.get("TimeLimit") == "UNLIMITED":
            self._end = self._next_question = math.inf
        else:
            self._next_question = time.monotonic() + 30

    def _show(self) -> dict[str, str]:
        # Users' text comes after these fields, so the first of each name counts.
        fields = re.findall(r"(?<!\S)(\w+)=(\S*)", _scontrol("--oneliner", "show", "job", self.id) or "")
        return dict(reversed(fields))


def has_scontrol() -> bool:
    """Some sites install it on their login nodes only."""
    return shutil.which("scontrol") is not None


def _scontrol(*arguments: str) -> str | None:
    """A busy controller times out now and then."""
    for _ in range(3 if has_scontrol() else 0):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["scontrol", *arguments]
            return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=60, errors="replace").stdout
        time.sleep(1)
    return None
