"""What a run needs from its launcher while it trains: its nodes, its deadline, its job's outcome, and requeueing."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Literal

from rlrun.runtime.duration import seconds_in
from rlrun.runtime.launch_spec import LaunchSpec

JobOutcome = Literal["running", "evicted", "requeued", "cancelled", "unknown"]
"""An evicted job has met its time limit or been preempted, and SLURM will not bring it back by itself."""

_SHORTEST_MARGIN, _LONGEST_MARGIN = 30, 900
_LONGEST_CLEAN_UP, _LONGEST_OUTAGE = 90, 1800


class JobEnvironment:
    """A launcher's job, seen from inside. This plain one starts one node, has no deadline and is never requeued."""

    joins_ray_cluster = False
    """Whether the job runs on a Ray cluster that exists already, so that rlrun starts none."""
    node_runner: str | None = None
    """The program that starts a process on every node, if there is one."""
    is_allocation = False
    """Whether a scheduler may end the job at a deadline or preempt it, so that the run has to be requeued."""
    limit: int | None = None
    """The time limit in seconds, if the job would get as long again after a requeue."""

    def __init__(self, spec: LaunchSpec, *, is_submitted: bool) -> None:
        self._spec = spec

    def node_index(self) -> int:
        """Return this node's index, in a process that `node_runner` started."""
        return 0

    def on_all_nodes(self, command: Sequence[str]) -> list[str]:
        """Return the command that runs `command` once on each node."""
        return list(command)

    def is_closing(self, notice: float = 0.0) -> bool:
        """Return whether it is time to save. `notice` is how long the trainer has been seen to need for that."""
        return False

    def close(self) -> None:
        """Give up the time that is left."""

    def ends_before(self, moment: float) -> bool:
        """Return whether training has to stop before `moment`, a time of `time.monotonic`."""
        return False

    def is_over(self) -> bool:
        """Return whether there is only just time to clean up."""
        return False

    def outcome(self) -> JobOutcome:
        """Return what has become of the job, after a stop signal or the trainer's failure."""
        return "cancelled"

    def requeue(self) -> bool:
        """Put the job back in the queue, unless it was cancelled. Return whether it will run again."""
        return False

    def why_not_requeued(self) -> str:
        return "its launcher cannot requeue it"


class RayEnvironment(JobEnvironment):
    """A job on an existing Ray cluster. Ray itself places the trainer's workers on the other nodes."""

    joins_ray_cluster = True


class SlurmEnvironment(JobEnvironment):
    """A SLURM job. Started by hand, a run only uses srun, and only inside `salloc`.

    The deadline comes from scontrol, since SLURM's warning signal may come a minute early, or not at all.
    """

    def __init__(self, spec: LaunchSpec, *, is_submitted: bool) -> None:
        super().__init__(spec, is_submitted=is_submitted)
        if "SLURM_JOB_ID" in os.environ:
            self.node_runner, self.is_allocation = "srun", is_submitted
        self._margin, self._end, self._closing = 0.0, math.inf, False
        self._next_query = 0.0

    def node_index(self) -> int:
        return int(os.environ["SLURM_PROCID"])

    def on_all_nodes(self, command: Sequence[str]) -> list[str]:
        return [*self._spec.srun, *command]

    def is_closing(self, notice: float = 0.0) -> bool:
        if time.monotonic() > self._next_query:
            self._query_deadline()
        # The default allows for a save that has not been seen yet.
        margin = max(self._margin, notice) if self._spec.save_margin_seconds else self._margin + notice
        if not self._closing and time.monotonic() > self._end - margin:
            self._query_deadline()  # An administrator may have given it longer.
            self._closing = time.monotonic() > self._end - margin - 5
        return self._closing

    def close(self) -> None:
        self._closing = True

    def ends_before(self, moment: float) -> bool:
        if moment > self._last_moment():
            self._query_deadline()
        return moment > self._last_moment()

    def is_over(self) -> bool:
        return self.is_closing() and time.monotonic() > self._last_moment()

    def _last_moment(self) -> float:
        return self._end - min(self._margin / 4, _LONGEST_CLEAN_UP)

    def outcome(self) -> JobOutcome:
        if not (job := self._show()):
            return "unknown"
        if int(job.get("Restarts", 0)) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            return "requeued"
        was_preempted = job.get("PreemptTime", "None") != "None"
        if was_preempted or job.get("Reason") in ("TimeLimit", "NodeDown") or job.get("JobState") == "TIMEOUT":
            return "evicted"
        return "running" if job.get("JobState") == "RUNNING" else "cancelled"

    def requeue(self) -> bool:
        refusals, deadline = 0, time.monotonic() + _LONGEST_OUTAGE
        while _has_scontrol() and refusals < 2 and time.monotonic() < deadline:
            if (outcome := self.outcome()) == "unknown":
                time.sleep(5)
            elif outcome in ("requeued", "cancelled"):
                return outcome == "requeued"
            elif _scontrol("requeue", _job_id()) is not None:
                return True
            else:
                refusals += 1
        return False

    def why_not_requeued(self) -> str:
        return "SLURM refused to requeue it" if _has_scontrol() else "its node has no scontrol to requeue it"

    def _query_deadline(self) -> None:
        job = self._show()
        limit, spent = seconds_in(job.get("TimeLimit", "")), seconds_in(job.get("RunTime", ""))
        end = os.environ.get("SLURM_JOB_END_TIME", "")
        if limit and spent is not None:
            self._end, self._next_query = time.monotonic() + limit - spent, math.inf
            self._margin = min(self._spec.save_margin_seconds or _default_margin(limit), limit * 0.9)
            self.limit = None if seconds_in(job.get("TimeMin", "")) else limit
        elif not _has_scontrol() and end.isdecimal():
            left = int(end) - time.time()
            self._end, self._next_query = time.monotonic() + left, math.inf
            self._margin = self._margin or min(self._spec.save_margin_seconds or _default_margin(left), left * 0.9)
        elif job.get("TimeLimit") == "UNLIMITED":
            self._end = self._next_query = math.inf
        else:
            self._next_query = time.monotonic() + 30

    def _show(self) -> dict[str, str]:
        # Users' text comes after these fields, so the first of each name counts.
        fields = re.findall(r"(?<!\S)(\w+)=(\S*)", _scontrol("--oneliner", "show", "job", _job_id()) or "")
        return dict(reversed(fields))


JOB_ENVIRONMENTS = {"local": JobEnvironment, "slurm": SlurmEnvironment, "ray": RayEnvironment}


def job_environment(spec: LaunchSpec, *, is_submitted: bool = False) -> JobEnvironment:
    """Return the environment of the run's launcher. `is_submitted` is for the supervisor of a scheduler's job."""
    if spec.launcher not in JOB_ENVIRONMENTS:
        sys.exit(f"This run's launcher is {spec.launcher}, but its runtime knows only {', '.join(JOB_ENVIRONMENTS)}.")
    return JOB_ENVIRONMENTS[spec.launcher](spec, is_submitted=is_submitted)


def _job_id() -> str:
    # The last task of an array has the array's own id, which would mean all of its tasks.
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _default_margin(limit_seconds: float) -> float:
    return min(max(limit_seconds / 10, _SHORTEST_MARGIN), _LONGEST_MARGIN)


def _has_scontrol() -> bool:
    # Some sites install it on their login nodes only.
    return shutil.which("scontrol") is not None


def _scontrol(*arguments: str) -> str | None:
    # A busy controller times out now and then.
    if not _has_scontrol():
        return None
    for _ in range(3):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["scontrol", *arguments]
            return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=60, errors="replace").stdout
        time.sleep(1)
    return None
