"""Calling SLURM's commands, and querying the status of submitted jobs."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from rlrun.findings import Finding, RlrunError, error, warning
from rlrun.launch.base import JobStatus
from rlrun.runtime.state import Submission

_TIMEOUT_SECONDS = 120
_DEFAULT_ARRAY_LIMIT = 1001
_TO_REACH_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_INTERFERING = re.compile(
    r"(SLURM|SRUN|SQUEUE|SCANCEL|SACCT|SINFO)_.*|SBATCH_(WAIT|ARRAY_INX|CLUSTERS|ERROR|NO_REQUEUE|SIGNAL)", re.ASCII
)
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT", "CONFIGURING")
_ENDINGS = {
    "BOOT_FAIL": "could not boot its nodes",
    "COMPLETED": "ended before the run did",
    "DEADLINE": "missed its deadline",
    "FAILED": "failed",
    "NODE_FAIL": "lost a node",
    "OUT_OF_MEMORY": "ran out of host memory",
    "PREEMPTED": "was preempted",
    "REVOKED": "was revoked",
    "TIMEOUT": "met its time limit",
}


class SlurmError(RlrunError):
    """A SLURM command failed."""

    def __init__(self, complaint: str) -> None:
        self.complaint = "; ".join(line.strip().rstrip(".") for line in complaint.splitlines() if line.strip())
        super().__init__(error("slurm-failed", f"{self.complaint}.", "launcher.name"))


@dataclass(frozen=True)
class Cluster:
    """The name, array limit and configuration of this machine's cluster."""

    name: str
    array_limit: int
    config: str
    """As `scontrol` shows it."""


@dataclass(frozen=True)
class OwnCluster:
    """A check that no variable names another cluster: jobs go to, and are queried on, this machine's own."""

    def check(self, *, use_network: bool) -> Finding | None:
        if not (name := next(filter(os.environ.get, ("SBATCH_CLUSTERS", "SLURM_CLUSTERS")), None)):
            return None
        message = (
            f"{name}={os.environ[name]} is ignored: the job goes to this machine's own cluster. For another, submit "
            "from its login node, or point SLURM_CONF at it."
        )
        return warning("other-cluster", message, "launcher.name")


def interfering_variables() -> list[str]:
    """List the variables to unset: an enclosing job's would leak into the new one, and a user's could filter output."""
    return [name for name in os.environ if _INTERFERING.fullmatch(name) and name not in _TO_REACH_SLURM]


def call(command: Sequence[str], text_in: str = "") -> str:
    unwanted = interfering_variables()
    variables = {name: value for name, value in os.environ.items() if name not in unwanted}
    try:
        ran = subprocess.run(
            command, input=text_in, env=variables, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on this machine") from None
    except (OSError, subprocess.TimeoutExpired) as problem:
        raise SlurmError(f"{command[0]} did not answer") from problem
    if ran.returncode:
        raise SlurmError(ran.stderr or f"{command[0]} exited with status {ran.returncode}")
    return ran.stdout


def cluster() -> Cluster:
    config = call(["scontrol", "show", "config"])
    name = re.search(r"^ClusterName\s*=\s*(\S+)", config, re.MULTILINE)
    limits = map(int, re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config, re.MULTILINE))
    return Cluster(name[1] if name else "", max(1, min(limits, default=_DEFAULT_ARRAY_LIMIT)), config)


def query(submissions: Sequence[Submission]) -> list[JobStatus]:
    """Return the jobs' statuses, from squeue while they are recent, and then from sacct where there is one."""
    try:
        by_id, by_ticket = _queue({submission.user for submission in submissions})
        here = cache(cluster)
        found = [by_ticket.get((each.ticket, each.task)) for each in submissions]
        for index, submission in enumerate(submissions):
            if found[index] is None and submission.cluster != here().name:
                found[index] = JobStatus("unreachable", f"it is on the cluster {submission.cluster}")
            elif found[index] is None:
                found[index] = by_id.get(submission.job_id or "")  # It may have been renamed.
    except SlurmError as problem:
        return [JobStatus("unreachable", f"SLURM could not be asked: {problem.complaint}")] * len(submissions)
    by_job = [(each.job_id or "", seen) for each, seen in zip(submissions, found, strict=True)]
    past = _accounts([job_id for job_id, seen in by_job if job_id and not seen])
    return [seen or past.get(job_id, JobStatus("gone")) for job_id, seen in by_job]


def _queue(users: set[str]) -> tuple[dict[str, JobStatus], dict[tuple[str, int | None], JobStatus]]:
    options = ["--noheader", "--all", "--array", "--states=all", f"--user={','.join(sorted(users))}"]
    by_id, by_ticket = {}, {}
    for line in call(["squeue", *options, "--format=%i|%T|%r|%j"]).splitlines():
        if line.count("|") >= 3:
            ids, state, reason, name = line.split("|", 3)
            for job_id, task in _tasks(ids):
                by_id[job_id] = by_ticket[name.rpartition(".")[2], task] = _job_status(job_id, state, reason)
    return by_id, by_ticket


def _accounts(job_ids: Sequence[str]) -> dict[str, JobStatus]:
    """Query sacct. It lags behind the controller, so only an ending counts."""
    found: dict[str, JobStatus] = {}
    if job_ids:
        jobs = ",".join(dict.fromkeys(job_id.partition("_")[0] for job_id in job_ids))
        options = ["--noheader", "--parsable2", "--allocations", f"--jobs={jobs}", "--format=JobID%200,State"]
        with contextlib.suppress(SlurmError):
            for ids, _, state in (line.partition("|") for line in call(["sacct", *options]).splitlines()):
                found |= {job_id: _job_status(job_id, state.partition(" ")[0], "") for job_id, _ in _tasks(ids)}
    return {job_id: seen for job_id, seen in found.items() if seen.phase in ("ended", "cancelled")}


def _tasks(ids: str) -> list[tuple[str, int | None]]:
    """Expand ids: `7` is a job, `7_2` a task of an array, and `7_[0-2,5%4]` several that never started."""
    job, _, indices = ids.partition("_")
    ranges = re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", indices.partition("%")[0])
    tasks = [task for low, high, step in ranges for task in range(int(low), int(high or low) + 1, int(step or 1))]
    return [(f"{job}_{task}", task) for task in tasks] or [(job, None)]


def _job_status(job_id: str, state: str, reason: str) -> JobStatus:
    if state in _WAITING:
        return JobStatus("pending", "" if reason in ("", "None") else f"SLURM waits for: {reason}", job_id)
    if state in _ENDINGS:
        return JobStatus("ended", _ENDINGS[state], job_id)
    return JobStatus("cancelled" if state == "CANCELLED" else "running", "", job_id)
