"""Choosing the memory and time that a job requests when its run sets none: a partition's defaults suit small jobs.

Each choice is tried with `sbatch --test-only`, since a real submission that can never run is accepted, and then waits.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rlrun import backends
from rlrun.findings import RlrunError, error
from rlrun.launch.slurm import client
from rlrun.launch.slurm.array import CPUS_PER_GPU, Array, Options, options_of
from rlrun.memory.estimate import estimate
from rlrun.memory.usage import GIB
from rlrun.runtime.duration import as_slurm_time, seconds_in
from rlrun.store.job import Job

_IN_SERVICE = ("idle", "mix", "alloc", "comp", "plnd")
_NODE = re.compile(r"^(.+?)\|(\d+)\|(\d+)\|(.*?)\|(.*?)\|(.*)", re.MULTILINE)
ALL_MEMORY = "0"
_GPUS_OF_A_WHOLE_NODE = 8
_HEADROOM, _GIB_A_GPU, _GIB_WITHOUT_GPUS = 1.25, 32, 8
"""The estimate counts tensors, and not the processes around them."""
_SECONDS_WITH_GPUS = 4 * 3600
_NO_NODES = re.compile(r"node configuration is not available|Required node not available", re.IGNORECASE)
_QUEUE_IS_FULL = re.compile(r"(Max|Grp)SubmitJob")


@dataclass(frozen=True)
class Node:
    """One node's resources, as sinfo reports them."""

    cpus: int
    memory_mib: int
    gpus: int
    is_in_service: bool


@dataclass(frozen=True)
class Partitions:
    """The partitions that a job may run in: their nodes, and what they give a job that does not ask."""

    settings: Sequence[Mapping[str, str]]
    """Each one's, as `scontrol` names them."""
    cluster: client.Cluster

    @classmethod
    def named(cls, names: str | None, cluster: client.Cluster) -> Partitions:
        wanted = (names or os.environ.get("SBATCH_PARTITION") or "").split(",")
        lines = client.call(["scontrol", "--oneliner", "--all", "show", "partition"]).splitlines()
        every = [dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in lines]
        if any(wanted):
            return cls([one for one in every if one.get("PartitionName") in wanted], cluster)
        return cls([one for one in every if one.get("Default") == "YES"], cluster)

    @property
    def longest_seconds(self) -> float:
        return max((seconds_in(one.get("MaxTime", "")) or math.inf for one in self.settings), default=math.inf)

    @property
    def default_seconds(self) -> float:
        times = (seconds_in(one.get("DefaultTime", "")) for one in self.settings)
        return min(filter(None, times), default=self.longest_seconds)

    def default_memory_mib(self, cpus: int, gpus: int) -> float:
        """Return a node's default memory. A per-GPU default beats the others, and a partition's the cluster's."""
        counts = {"GPU": gpus, "CPU": cpus, "Node": 1}

        def of(settings: Mapping[str, str]) -> float:
            own = " ".join(f"{name}={value}" for name, value in settings.items())
            texts = (own, self.cluster.config)
            order = [("GPU", text) for text in texts] + [(unit, text) for text in texts for unit in ("CPU", "Node")]
            for unit, text in order:
                size = re.search(rf"\bDefMemPer{unit} *= *([1-9]\d*)", text)
                if counts[unit] and size:
                    return int(size[1]) * counts[unit]
            return math.inf

        return min(map(of, self.settings), default=math.inf)

    def nodes(self) -> list[Node]:
        if not (names := ",".join(one["PartitionName"] for one in self.settings)):
            return []
        listing = client.call(["sinfo", "--noheader", "--Node", f"--partition={names}", "--format=%N|%c|%m|%t|%a|%G"])
        found = {}
        for name, cpus, memory, state, up, gres in _NODE.findall(listing):
            gpus = sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)(?=[,(]|$)", gres.strip())))
            is_in_service = up == "up" and state.startswith(_IN_SERVICE) and not state.endswith(("*", "$"))
            found[name] = Node(int(cpus), int(memory), gpus, is_in_service)
        return list(found.values())


def memory(jobs: Sequence[Job]) -> Options:
    """Return the memory option for jobs of one shape, as far as it is known without querying the cluster."""
    run = jobs[0].run
    asked, gpus = options_of(run), run.hardware.gpus_per_node
    if any(name.startswith(("mem-per-", "SBATCH_MEM_PER_")) for name in (*asked, *os.environ)) or "mem" in asked:
        return {}
    if gpus >= _GPUS_OF_A_WHOLE_NODE or asked.get("exclusive", "no") is None:
        return {"mem": ALL_MEMORY}
    return {"mem": f"{_needed_gib(jobs)}G"}


def choose_defaults(array: Array, cluster: client.Cluster) -> tuple[Options, str | None]:
    """Return the first defaults that the cluster accepts for this shape, and a remark on the job."""
    job = array.jobs[0]
    partitions = Partitions.named(job.run.launcher.partition, cluster)
    # The best comes first. A site may forbid any of them, so the last asks for nothing.
    candidates = [{**size, **time} for size in _memories(array.jobs, partitions) for time in _times(job, partitions)]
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


def _mebibytes(size: str | None) -> int:
    """Parse a size as sbatch does. Return 0 for all of a node's memory, or for an invalid size."""
    text = (size or "").upper().removesuffix("B")
    number, unit = (text[:-1], text[-1]) if text.endswith(("K", "M", "G", "T")) else (text, "M")
    return int(int(number) * 1024 ** ("KMGT".index(unit) - 1)) if number.isdecimal() else 0


def _cpus_of(job: Job) -> int:
    asked = options_of(job.run).get("cpus-per-task") or ""
    return int(asked) if asked.isdecimal() else 0


def _has_time_limit(job: Job) -> bool:
    return bool(job.run.launcher.time or os.environ.get("SBATCH_TIMELIMIT"))


def _memories(jobs: Sequence[Job], partitions: Partitions) -> list[Options]:
    if not (wanted := memory(jobs)):
        return [{}]
    if wanted["mem"] == ALL_MEMORY:
        return [wanted, {"mem": f"{_needed_gib(jobs)}G"}, {}]
    size, gpus = _mebibytes(wanted["mem"]), jobs[0].run.hardware.gpus_per_node
    if partitions.default_memory_mib(_cpus_of(jobs[0]) or gpus * CPUS_PER_GPU, gpus) >= size:
        return [{}]
    is_too_much = all(node.memory_mib < size for node in partitions.nodes() if node.gpus >= gpus)
    fallbacks: list[Options] = [{"mem": ALL_MEMORY}, {}]
    return fallbacks if is_too_much else [wanted, *fallbacks]


def _times(job: Job, partitions: Partitions) -> list[Options]:
    wanted = int(min(_SECONDS_WITH_GPUS, partitions.longest_seconds))
    if _has_time_limit(job) or not job.run.hardware.gpus or partitions.default_seconds >= wanted:
        return [{}]
    return [{"time": as_slurm_time(wanted)}, {}]


def _needed_gib(jobs: Sequence[Job]) -> int:
    around = jobs[0].run.hardware.gpus_per_node * _GIB_A_GPU or _GIB_WITHOUT_GPUS
    return math.ceil(_HEADROOM * max(map(_host_bytes, jobs)) / GIB) + around


def _host_bytes(job: Job) -> int:
    with contextlib.suppress(OverflowError):  # Counts have no upper bound.
        if usage := backends.get(job.run.backend.name).memory(job.run.with_episodes_merged(), job.facts):
            return estimate(usage).host_bytes
    return 0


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
    cpus, memory = _cpus_of(array.jobs[0]), _mebibytes(asked.get("mem"))
    suitable = [one for one in partitions.nodes() if one.gpus >= gpus and one.cpus >= cpus and one.memory_mib >= memory]
    return sum(node.is_in_service for node in suitable) < hardware.nodes <= len(suitable)


def _time_remark(array: Array, partitions: Partitions) -> str | None:
    asked, longest = seconds_in(array.options().get("time") or ""), partitions.longest_seconds
    if asked and asked > longest:  # The test lets this pass.
        return f"launcher.time is over the partition's {as_slurm_time(int(longest))}, so only a QOS can let it start"
    limit = asked or partitions.default_seconds
    if _has_time_limit(array.jobs[0]) or limit == math.inf:
        return None
    return f"launcher.time is not set, so an allocation lasts at most {as_slurm_time(int(limit))}"
