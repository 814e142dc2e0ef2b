"""SLURM's own commands."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from rlrun.findings import Finding, RlrunError, error, warning

_TIMEOUT_SECONDS = 120
_DEFAULT_ARRAY_LIMIT = 1001
_TO_REACH_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_INTERFERING = re.compile(
    r"(SLURM|SRUN|SQUEUE|SCANCEL|SACCT|SINFO)_.*|SBATCH_(WAIT|ARRAY_INX|CLUSTERS|ERROR|NO_REQUEUE|SIGNAL)", re.ASCII
)


class SlurmError(RlrunError):
    def __init__(self, complaint: str) -> None:
        self.complaint = "; ".join(line.strip().rstrip(".") for line in complaint.splitlines() if line.strip())
        super().__init__(error("slurm-failed", f"{self.complaint}.", "launcher.name"))


@dataclass(frozen=True)
class Cluster:
    name: str
    array_limit: int
    config: str
    """As `scontrol` shows it."""


@dataclass(frozen=True)
class OwnCluster:
    """Jobs are submitted to, and looked for on, the cluster that this machine belongs to."""

    def check(self, *, use_network: bool) -> Finding | None:
        if not (name := next(filter(os.environ.get, ("SBATCH_CLUSTERS", "SLURM_CLUSTERS")), None)):
            return None
        message = (
            f"{name}={os.environ[name]} is ignored: the job goes to this machine's own cluster. For another, submit "
            "from its login node, or point SLURM_CONF at it."
        )
        return warning("other-cluster", message, "launcher.name")


def interfering_variables() -> list[str]:
    """An enclosing allocation's would leak into the new job, and a user's defaults could filter a listing."""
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
    limits = [
        int(limit) for limit in re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config, re.MULTILINE)
    ]
    return Cluster(name[1] if name else "", max(1, min(limits, default=_DEFAULT_ARRAY_LIMIT)), config)
