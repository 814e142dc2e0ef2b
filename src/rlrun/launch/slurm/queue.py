"""What has become of submitted jobs: squeue knows while they are recent, and sacct, where there is one, after."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from functools import cache

from rlrun.launch.base import JobStatus
from rlrun.launch.slurm import client
from rlrun.runtime.submission import Submission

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


def look(submissions: Sequence[Submission]) -> list[JobStatus]:
    try:
        by_id, by_ticket = _queue({submission.user for submission in submissions})
        here = cache(client.cluster)
        found = [by_ticket.get((each.ticket, each.task)) for each in submissions]
        for index, submission in enumerate(submissions):
            if found[index] is None and submission.cluster != here().name:
                found[index] = JobStatus("unreachable", f"it is on the cluster {submission.cluster}")
            elif found[index] is None:
                found[index] = by_id.get(submission.job_id or "")  # It may have been renamed.
    except client.SlurmError as problem:
        return [JobStatus("unreachable", f"SLURM could not be asked: {problem.complaint}")] * len(submissions)
    past = _accounts([each.job_id for each, seen in zip(submissions, found, strict=True) if each.job_id and not seen])
    return [
        seen or past.get(each.job_id or "", JobStatus("gone")) for each, seen in zip(submissions, found, strict=True)
    ]


def _queue(users: set[str]) -> tuple[dict[str, JobStatus], dict[tuple[str, int | None], JobStatus]]:
    options = ["--noheader", "--all", "--array", "--states=all", f"--user={','.join(sorted(users))}"]
    by_id, by_ticket = {}, {}
    for line in client.call(["squeue", *options, "--format=%i|%T|%r|%j"]).splitlines():
        if line.count("|") >= 3:
            ids, state, reason, name = line.split("|", 3)
            for job_id, task in _tasks(ids):
                by_id[job_id] = by_ticket[name.rpartition(".")[2], task] = _sighting(job_id, state, reason)
    return by_id, by_ticket


def _accounts(job_ids: Sequence[str]) -> dict[str, JobStatus]:
    """It lags behind the controller, so only an ending counts."""
    found: dict[str, JobStatus] = {}
    if job_ids:
        jobs = ",".join(dict.fromkeys(job_id.partition("_")[0] for job_id in job_ids))
        options = ["--noheader", "--parsable2", "--allocations", f"--jobs={jobs}", "--format=JobID%200,State"]
        with contextlib.suppress(client.SlurmError):
            for ids, _, state in (line.partition("|") for line in client.call(["sacct", *options]).splitlines()):
                found |= {job_id: _sighting(job_id, state.partition(" ")[0], "") for job_id, _ in _tasks(ids)}
    return {job_id: seen for job_id, seen in found.items() if seen.phase in ("ended", "cancelled")}


def _tasks(ids: str) -> list[tuple[str, int | None]]:
    """`7` is a job, `7_2` a task of an array, and `7_[0-2,5%4]` several that never started."""
    job, _, indices = ids.partition("_")
    ranges = re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", indices.partition("%")[0])
    tasks = [task for low, high, step in ranges for task in range(int(low), int(high or low) + 1, int(step or 1))]
    return [(f"{job}_{task}", task) for task in tasks] or [(job, None)]


def _sighting(job_id: str, state: str, reason: str) -> JobStatus:
    if state in _WAITING:
        return JobStatus("pending", "" if reason in ("", "None") else f"SLURM waits for: {reason}", job_id)
    if state in _ENDINGS:
        return JobStatus("ended", _ENDINGS[state], job_id)
    return JobStatus("cancelled" if state == "CANCELLED" else "running", "", job_id)
