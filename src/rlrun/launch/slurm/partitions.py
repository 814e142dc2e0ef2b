"""The partitions that a job may run in: their nodes, and what they give a job that does not ask."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlrun.launch.slurm import client
from rlrun.runtime.duration import seconds_in

_IN_SERVICE = ("idle", "mix", "alloc", "comp", "plnd")
_NODE = re.compile(r"^(.+?)\|(\d+)\|(\d+)\|(.*?)\|(.*?)\|(.*)", re.MULTILINE)


@dataclass(frozen=True)
class Node:
    cpus: int
    memory_mib: int
    gpus: int
    is_in_service: bool


@dataclass(frozen=True)
class Partitions:
    settings: Sequence[Mapping[str, str]]
    """Each one's, as `scontrol` names them."""
    cluster: client.Cluster

    @classmethod
    def named(cls, names: str | None, cluster: client.Cluster) -> Partitions:
        wanted = (names or os.environ.get("SBATCH_PARTITION") or "").split(",")
        lines = client.call(["scontrol", "--oneliner", "--all", "show", "partition"]).splitlines()
        every = [dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in lines]
        chosen = (
            one for one in every if (one.get("PartitionName") in wanted if any(wanted) else one.get("Default") == "YES")
        )
        return cls(list(chosen), cluster)

    @property
    def longest_seconds(self) -> float:
        return max((seconds_in(one.get("MaxTime", "")) or math.inf for one in self.settings), default=math.inf)

    @property
    def default_seconds(self) -> float:
        times = (seconds_in(one.get("DefaultTime", "")) for one in self.settings)
        return min(filter(None, times), default=self.longest_seconds)

    def default_memory_mib(self, cpus: int, gpus: int) -> float:
        """For each node. A default for each GPU beats the others, and a partition's beats the cluster's."""
        counts = {"GPU": gpus, "CPU": cpus, "Node": 1}

        def of(settings: Mapping[str, str]) -> float:
            own = " ".join(f"{name}={value}" for name, value in settings.items())
            texts = (own, self.cluster.config)
            order = [("GPU", text) for text in texts] + [(unit, text) for text in texts for unit in ("CPU", "Node")]
            for unit, text in order:
                if counts[unit] and (size := re.search(rf"\bDefMemPer{unit} *= *([1-9]\d*)", text)):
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
