"""Asking `sbatch --test-only` first: a real submission of what can never run is accepted, and then waits for ever."""

from __future__ import annotations

import bisect
import math
import re
from dataclasses import replace

from rlrun.findings import RlrunError, error
from rlrun.launch.slurm import client, defaults
from rlrun.launch.slurm.array import Array
from rlrun.launch.slurm.defaults import Partitions
from rlrun.launch.slurm.options import Options, options_of
from rlrun.runtime.duration import as_slurm_time, seconds_in

_NO_NODES = re.compile(r"node configuration is not available|Required node not available", re.IGNORECASE)
_QUEUE_IS_FULL = re.compile(r"(Max|Grp)SubmitJob")


def choose_defaults(array: Array, cluster: client.Cluster) -> tuple[Options, str | None]:
    """Return the first defaults that the cluster accepts for this shape, and a remark on the job."""
    job = array.jobs[0]
    partitions = Partitions.named(job.run.launcher.partition, cluster)
    candidates = defaults.candidates(array.jobs, partitions)
    for chosen in candidates:
        # One task stands for all, as the queue may have room for only some.
        single = replace(array, jobs=[job], defaults=chosen)
        complaint = _complaint(single)
        would_wait = bool(complaint and _NO_NODES.search(complaint)) and _lacks_only_nodes(single, partitions)
        if complaint is None or would_wait or is_queue_full(complaint):
            remarks = ["it waits for nodes that are down or drained"] if would_wait else []
            if "mem" in candidates[0] and "mem" not in chosen:
                remarks.append("SLURM refuses --mem, so it has the cluster's default memory")
            remarks += filter(None, [_time_remark(single, partitions)])
            return chosen, "; ".join(remarks) or None
    asked = " ".join(f"{name}={value}" for name, value in options_of(job.run).items() if value)
    message = (
        f"SLURM would not run a job with {asked}: {complaint}. Change the launcher.* keys, or "
        "launchers.slurm in the site file; `sinfo` shows what there is."
    )
    raise RlrunError(error("slurm-refused", message, "launcher.name"))


def is_queue_full(complaint: str) -> bool:
    return bool(_QUEUE_IS_FULL.search(complaint))


def room_for(array: Array) -> int:
    """Return how many tasks fit the limit on a user's queued jobs, for an array that does not fit whole."""
    sizes = range(1, len(array.jobs))
    return bisect.bisect(sizes, False, key=lambda size: is_queue_full(_complaint(replace(array, first=size)) or ""))


def _complaint(array: Array) -> str | None:
    try:
        client.call(["sbatch", "--test-only", *array.arguments()], array.script())
    except client.SlurmError as problem:
        return problem.complaint
    return None


def _lacks_only_nodes(array: Array, partitions: Partitions) -> bool:
    # The test leaves out nodes that are down or drained, and so refuses a job that would only wait for them.
    asked, hardware = array.options(), array.jobs[0].run.hardware
    gpus = hardware.gpus_per_node if any("gpu" in f"{name}{asked.get('gres')}" for name in asked) else 0
    cpus, memory = defaults.cpus_of(array.jobs[0]), defaults.mebibytes(asked.get("mem"))
    suitable = [
        node for node in partitions.nodes() if node.gpus >= gpus and node.cpus >= cpus and node.memory_mib >= memory
    ]
    return sum(node.is_in_service for node in suitable) < hardware.nodes <= len(suitable)


def _time_remark(array: Array, partitions: Partitions) -> str | None:
    asked, longest = seconds_in(array.options().get("time") or ""), partitions.longest_seconds
    if asked and asked > longest:  # The test lets this pass.
        return f"launcher.time is over the partition's {as_slurm_time(int(longest))}, so only a QOS can let it start"
    limit = asked or partitions.default_seconds
    if defaults.has_a_time(array.jobs[0]) or limit == math.inf:
        return None
    return f"launcher.time is not set, so an allocation lasts at most {as_slurm_time(int(limit))}"
