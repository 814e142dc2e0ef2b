"""The memory and the time that a job asks for when its run does not say. A cluster's own defaults suit small jobs."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence

from rlrun import backends
from rlrun.launch.slurm.options import CPUS_PER_GPU, Options, options_of
from rlrun.launch.slurm.partitions import Partitions
from rlrun.memory.estimate import estimate
from rlrun.memory.usage import GIB
from rlrun.runtime.duration import as_slurm_time
from rlrun.store.job import Job

ALL_MEMORY = "0"
_GPUS_OF_A_WHOLE_NODE = 8
_HEADROOM, _GIB_A_GPU, _GIB_WITHOUT_GPUS = 1.25, 32, 8
"""The estimate counts tensors, and not the processes around them."""
_SECONDS_WITH_GPUS = 4 * 3600


def memory(jobs: Sequence[Job]) -> Options:
    """For jobs of one shape, as far as can be said without asking the cluster."""
    run = jobs[0].run
    asked, gpus = options_of(run), run.hardware.gpus_per_node
    if any(name.startswith(("mem-per-", "SBATCH_MEM_PER_")) for name in (*asked, *os.environ)) or "mem" in asked:
        return {}
    if gpus >= _GPUS_OF_A_WHOLE_NODE or asked.get("exclusive", "no") is None:
        return {"mem": ALL_MEMORY}
    return {"mem": f"{_needed_gib(jobs)}G"}


def candidates(jobs: Sequence[Job], partitions: Partitions) -> list[Options]:
    """Best first. A site may forbid any of them, so the last asks for nothing."""
    return [{**size, **time} for size in _memories(jobs, partitions) for time in _times(jobs[0], partitions)]


def mebibytes(size: str | None) -> int:
    """As sbatch reads it; 0 for all there is, or for what it cannot read."""
    text = (size or "").upper().removesuffix("B")
    number, unit = (text[:-1], text[-1]) if text.endswith(("K", "M", "G", "T")) else (text, "M")
    return int(int(number) * 1024 ** ("KMGT".index(unit) - 1)) if number.isdecimal() else 0


def cpus_of(job: Job) -> int:
    asked = options_of(job.run).get("cpus-per-task") or ""
    return int(asked) if asked.isdecimal() else 0


def _memories(jobs: Sequence[Job], partitions: Partitions) -> list[Options]:
    if not (wanted := memory(jobs)):
        return [{}]
    if wanted["mem"] == ALL_MEMORY:
        return [wanted, {"mem": f"{_needed_gib(jobs)}G"}, {}]
    size, gpus = mebibytes(wanted["mem"]), jobs[0].run.hardware.gpus_per_node
    if partitions.default_memory_mib(cpus_of(jobs[0]) or gpus * CPUS_PER_GPU, gpus) >= size:
        return [{}]
    is_too_much = all(node.memory_mib < size for node in partitions.nodes() if node.gpus >= gpus)
    return [*([] if is_too_much else [wanted]), {"mem": ALL_MEMORY}, {}]


def _times(job: Job, partitions: Partitions) -> list[Options]:
    wanted = int(min(_SECONDS_WITH_GPUS, partitions.longest_seconds))
    if has_a_time(job) or not job.run.hardware.gpus or partitions.default_seconds >= wanted:
        return [{}]
    return [{"time": as_slurm_time(wanted)}, {}]


def has_a_time(job: Job) -> bool:
    return bool(job.run.launcher.time or os.environ.get("SBATCH_TIMELIMIT"))


def _needed_gib(jobs: Sequence[Job]) -> int:
    around = jobs[0].run.hardware.gpus_per_node * _GIB_A_GPU or _GIB_WITHOUT_GPUS
    return math.ceil(_HEADROOM * max(map(_host_bytes, jobs)) / GIB) + around


def _host_bytes(job: Job) -> int:
    with contextlib.suppress(OverflowError):  # Counts have no upper bound.
        if usage := backends.get(job.run.backend.name).memory(job.run, job.facts):
            return estimate(usage).host_bytes
    return 0
