"""The SLURM launcher: it submits one array for each resource shape, split at the cluster's limit."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlrun.backends.base import Command
from rlrun.config.schema import Run
from rlrun.findings import Finding, count
from rlrun.launch.base import Batch, JobStatus, Scheduler
from rlrun.launch.slurm import client, defaults, follow_up
from rlrun.launch.slurm.array import Array, by_shape, check_options, options_of
from rlrun.probe.needs import Need, Program
from rlrun.runtime.files import write_atomically
from rlrun.runtime.state import Submission
from rlrun.store.job import Job
from rlrun.store.submissions import ticket_folder, writing_to

SBATCH_FILE = "job.sbatch"
_PREVIEWED_SHAPES, _PREVIEWED_IDS = 3, 6


class SlurmLauncher(Scheduler):
    """Submits runs to SLURM with sbatch."""

    title = "SLURM"
    own_keys = (
        *("account", "partition", "qos", "constraint", "time", "save_margin"),
        *("cpus_per_node", "memory", "setup", "sbatch", "srun"),
    )

    def needs(self, run: Run) -> Iterator[Need]:
        yield Program("sbatch", "launcher.name", "Run this on a cluster's login node, or choose another launcher.")
        yield client.OwnCluster()

    def check(self, run: Run, command: Command) -> Iterable[Finding]:
        return check_options(run)

    def preview(self, jobs: Sequence[Job]) -> list[str]:
        shapes, lines = by_shape(jobs), []
        for shape in shapes[:_PREVIEWED_SHAPES]:
            text = Array(shape, "TICKET", defaults.memory(shape)).script()
            if unlisted := " ".join(job.id for job in shape[_PREVIEWED_IDS:]):
                text = text.replace(unlisted, "...")
            lines += [f"# For sbatch: {count(len(shape), 'run')}", *text.splitlines(), ""]
        if len(shapes) > _PREVIEWED_SHAPES:
            return [*lines, f"# And {count(len(shapes) - _PREVIEWED_SHAPES, 'more script')}."]
        return lines[:-1]

    def batches(self, jobs: Sequence[Job]) -> list[Batch]:
        cluster, user, batches = client.cluster(), str(os.getuid()), []
        for shape in by_shape(jobs):
            chosen, remark = defaults.choose_defaults(Array(shape, "trial"), cluster)
            parts = (shape[start : start + cluster.array_limit] for start in range(0, len(shape), cluster.array_limit))
            arrays = [Array(part, secrets.token_hex(4), chosen) for part in parts]
            sent: list[str] = []
            for array in arrays:
                tasks = range(len(array.jobs)) if array.is_array else [None]
                submissions = [Submission("slurm", array.ticket, cluster.name, user, task) for task in tasks]
                batches.append(Batch(array.jobs, submissions, partial(_send, array, sent), remark))
        return batches

    def inherits_environment(self, run: Run) -> bool:
        exported = options_of(run).get("export") or os.environ.get("SBATCH_EXPORT") or "ALL"
        return "ALL" in exported.upper().split(",")

    def query(self, submissions: Sequence[Submission]) -> list[JobStatus]:
        return client.query(submissions)

    def cancel(self, submissions: Mapping[Path, Submission]) -> None:
        live = (seen.job_id for seen in self.query(list(submissions.values())) if seen.phase in ("pending", "running"))
        if job_ids := list(filter(None, live)):
            client.call(["scancel", "--quiet", *job_ids])

    def run_after(self, job_ids: Sequence[str], like: Job, command: Sequence[str], log: Path) -> bool:
        return follow_up.submit(job_ids, like.run, command, log)


def _send(array: Array, sent: list[str]) -> list[str]:
    try:
        return _submit(array, sent)
    except client.SlurmError as problem:
        if not defaults.is_queue_full(problem.complaint):
            raise
    room = defaults.room_for(array)  # Each task counts as a job.
    return _submit(replace(array, first=room), sent) if room else []


def _submit(array: Array, sent: list[str]) -> list[str]:
    """Submit an array. It waits for the last in `sent`, the earlier parts of its shape, so the cap holds for all."""
    from rlrun.launch.slurm import executor  # Submitit takes as long to import as a plan takes to make.

    after = sent[-1] if sent and array.jobs[0].run.launcher.max_parallel else None
    script = ticket_folder(array.root, array.ticket) / SBATCH_FILE
    with writing_to(array.root):
        script.parent.mkdir(exist_ok=True)
        write_atomically(script, array.script(after))
        sent.append(executor.submit(script, array.arguments(after)))
    return [f"{sent[-1]}_{task}" for task in range(array.first or len(array.jobs))] if array.is_array else [sent[-1]]
