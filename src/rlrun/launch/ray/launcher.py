"""The Ray launcher. Ray cannot queue whole runs, so a sweep is split into lanes: jobs that train runs in turn."""

from __future__ import annotations

import contextlib
import os
import secrets
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from rlrun.backends.base import Command
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, error
from rlrun.launch.base import Batch, JobStatus, Scheduler
from rlrun.launch.ray.client import Capacity, JobsApi, RayError, survey, uses_cache
from rlrun.probe.hub import Cache
from rlrun.probe.needs import Need, RayAddress
from rlrun.runtime.files import write_atomically
from rlrun.runtime.launch_spec import SCRIPT_FILE
from rlrun.runtime.state import STATE_FILE, Submission, read_state, read_submission
from rlrun.store.job import Job
from rlrun.store.submissions import job_log, ticket_folder, writing_to

LANE_FILE = "job.sh"
_RUNS_OF_LANE = "rlrun_runs"
_LANE = """\
#!/bin/sh
echo 'rlrun keeps the output in the run folders: see `rlrun logs`.'
exec >>{log} 2>&1
worst=0
for id in {ids}; do
  run={root}/$id
  # A supervisor that was killed cannot ask to come back.
  while
    sh "$run/{script}" --ticket={ticket}
    status=$?
    [ $status = 137 ] && grep -q '"state": "running"' "$run/{state}"
  do :; done
  [ $status = 0 ] || worst=$status
done
exit $worst
"""


class RayLauncher(Scheduler):
    """Submits runs to an existing Ray cluster."""

    title = "Ray"
    own_keys = ("address", "token_file")

    def needs(self, run: Run) -> Iterator[Need]:
        yield RayAddress(run.launcher.address)

    def check(self, run: Run, command: Command) -> Iterator[Finding]:
        if command.starts == "torchrun" and run.hardware.nodes > 1:
            message = f"launcher=ray starts one process, but torchrun needs one on each of {run.hardware.nodes} nodes."
            yield error("conflict", message, "launcher.name", "hardware.nodes", fix=["launcher=slurm"])
        if run.backend.container and command.starts == "ray":
            message = "Under launcher=ray the workers run where the cluster does, and not in backend.container."
            yield error("conflict", message, "backend.container", "launcher.name", fix=["backend.container=null"])

    def uses_cache(self, job: Job, cache: Cache) -> bool:
        named = any(job.command.variables.get(name) for name in ("HF_HOME", "HF_HUB_CACHE"))
        return uses_cache(_api(job), _pythons(job), cache.models, is_named_by_the_run=named)

    def preview(self, jobs: Sequence[Job]) -> list[str]:
        addresses = dict.fromkeys(RayAddress(job.run.launcher.address).url() or "<launcher.address>" for job in jobs)
        return [f"# Submitted to {address}/api/jobs/" for address in addresses]

    def batches(self, jobs: Sequence[Job]) -> list[Batch]:
        by_cluster = defaultdict(list)
        for job in jobs:
            by_cluster[_api(job), job.directory.parent].append(job)
        return [batch for (api, root), own in by_cluster.items() for batch in _lanes(api, root, own)]

    def inherits_environment(self, run: Run) -> bool:
        return False

    def query(self, submissions: Sequence[Submission]) -> list[JobStatus]:
        unreachable: dict[str, JobStatus] = {}

        @cache
        def query_job(address: str, token_file: str | None, ticket: str) -> JobStatus:
            try:
                return unreachable.get(address) or _job_status(JobsApi(address, token_file), _job_id(ticket))
            except RayError as problem:
                return unreachable.setdefault(address, JobStatus("unreachable", problem.complaint))

        return [query_job(each.cluster, each.token_file, each.ticket) for each in submissions]

    def cancel(self, submissions: Mapping[Path, Submission]) -> None:
        """Stop the lanes that have no other live run. One that has skips the cancelled runs."""
        for submission, root in {submission: folder.parent for folder, submission in submissions.items()}.items():
            api, job_id = JobsApi(submission.cluster, submission.token_file), _job_id(submission.ticket)
            with contextlib.suppress(RayError):
                ids = ((api.info(job_id) or {}).get("metadata") or {}).get(_RUNS_OF_LANE, "").split()
                others = {root / run_id for run_id in ids} - submissions.keys()
                if not any(read_state(run).is_live and read_submission(run) == submission for run in others):
                    api.stop(job_id)


def _api(job: Job) -> JobsApi:
    return JobsApi(str(RayAddress(job.run.launcher.address).url()), job.run.launcher.token_file)


def _pythons(job: Job) -> list[str]:
    return [job.command.runner[0], "python", "python3"]


def _lanes(api: JobsApi, root: Path, jobs: Sequence[Job]) -> Iterator[Batch]:
    largest = max(jobs, key=lambda job: job.run.hardware.gpus)
    capacity = survey(api, root, _pythons(largest))
    gpus, lanes = largest.run.hardware.gpus, min(len(jobs), _room(largest.run, capacity))
    # It may be a cluster that grows on demand, or whose other jobs are about to end.
    shortage = f"it takes {count(gpus, 'GPU')}, and the cluster has {capacity.gpus} free"
    remark = shortage if gpus > capacity.gpus else None
    # A lane holds the GPUs of a trainer that does not ask Ray for them, which would starve one that does.
    is_driver = [job.command.starts == "ray" for job in jobs]
    for kind in dict.fromkeys(is_driver):
        alike = [job for job, its_kind in zip(jobs, is_driver, strict=True) if its_kind == kind]
        for lane in filter(None, (alike[first::lanes] for first in range(lanes))):
            ticket = secrets.token_hex(4)
            submission = Submission("ray", ticket, api.address, str(os.getuid()), token_file=api.token_file)
            yield Batch(lane, [submission] * len(lane), partial(_send, api, root, lane, submission), remark)


def _room(run: Run, capacity: Capacity) -> int:
    """Return how many runs fit at once. Runs that each got a part of their GPUs would deadlock."""
    fitting = max(1, capacity.gpus // run.hardware.gpus if run.hardware.gpus else capacity.cpus)
    return min(fitting, run.launcher.max_parallel or fitting)


def _send(api: JobsApi, root: Path, lane: Sequence[Job], submission: Submission) -> list[str]:
    script = ticket_folder(root, submission.ticket) / LANE_FILE
    ids = " ".join(job.id for job in lane)
    text = _LANE.format(
        log=shlex.quote(str(job_log(root, submission))),
        ids=ids,
        root=shlex.quote(str(root)),
        script=SCRIPT_FILE,
        ticket=submission.ticket,
        state=STATE_FILE,
    )
    with writing_to(root):
        script.parent.mkdir()
        write_atomically(script, text)
    gpus = max(job.run.hardware.gpus for job in lane)
    held = {} if lane[0].command.starts == "ray" else {"entrypoint_num_cpus": 1, "entrypoint_num_gpus": gpus}
    job_id = _job_id(submission.ticket)
    api.submit(job_id, shlex.join(["sh", str(script)]), metadata={_RUNS_OF_LANE: ids}, **held)
    return [job_id] * len(lane)


def _job_id(ticket: str) -> str:
    return f"rlrun-{ticket}"


def _job_status(api: JobsApi, job_id: str) -> JobStatus:
    if (info := api.info(job_id)) is None:
        return JobStatus("gone")
    status, said = info.get("status"), str(info.get("message")).partition("\n")[0].partition(", last available")[0]
    if status == "PENDING":
        return JobStatus("pending", "Ray has not started it", job_id)
    if status in ("RUNNING", "STOPPED"):
        return JobStatus("running" if status == "RUNNING" else "cancelled", "", job_id)
    return JobStatus("ended", f"ended: {said.rstrip('.')}", job_id)
