"""The local launcher's resources: each run that trains at the same time gets GPUs or cores of its own."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from rlrun.config.schema import Run
from rlrun.launch.base import Launcher
from rlrun.probe import machine
from rlrun.probe.needs import LocalHardware, Need
from rlrun.runtime.files import try_lock

GIB_PER_CPU_RUN = 4


class LocalLauncher(Launcher):
    """Runs jobs on this machine."""

    def needs(self, run: Run) -> Iterator[Need]:
        yield LocalHardware(run.hardware.nodes, run.hardware.gpus_per_node, run.hardware.device)


@dataclass
class Share:
    """The GPUs or cores that one run holds."""

    variables: dict[str, str] = field(default_factory=dict)
    cores: Sequence[int] = ()
    """Empty for any."""
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def pin(self, pid: int) -> None:
        if sys.platform == "linux" and self.cores:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(pid, self.cores)


class Machine:
    """Divides this machine's GPUs and cores among the runs of a launch."""

    def __init__(self, runs: Sequence[Run]) -> None:
        cores, on_cpu = machine.core_ids(), [run for run in runs if not run.hardware.gpus]
        room = max(1, min(len(cores), int(machine.memory_gib() // GIB_PER_CPU_RUN)))
        # A second thread speeds one run up by a quarter; a second run doubles the work done.
        slots = min([len(on_cpu), *(run.launcher.max_parallel or room for run in on_cpu)])
        each = len(cores) // slots if slots else 0
        self._threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(each or 1)} if slots > 1 else {}
        self._free_cores = [cores[slot * each : (slot + 1) * each] for slot in range(slots)]

    def claim(self, run: Run) -> Share | None:
        """Reserve what a run needs, or return None while that is in use."""
        if run.hardware.gpus:
            return _claim_gpus(run)
        if not self._free_cores:
            return None
        cores = self._free_cores.pop(0)
        share = Share(self._threads, cores)
        share.held.callback(self._free_cores.append, cores)
        return share


def _claim_gpus(run: Run) -> Share | None:
    # A lock on each GPU also keeps this user's other `train` commands off it.
    locks = Path(tempfile.gettempdir(), f"rlrun-gpus-{os.getuid()}")
    locks.mkdir(mode=0o700, exist_ok=True)
    # Nodes may share a temp folder, and each allocation numbers its own GPUs from 0.
    place = f"{socket.gethostname()}-{os.environ.get('SLURM_JOB_ID', '')}"
    is_cuda, taken, share = run.hardware.device == "cuda", [], Share()
    chosen = run.variables.get("CUDA_VISIBLE_DEVICES")
    gpus = ["mps"]
    if is_cuda:
        gpus = chosen.split(",") if chosen else machine.cuda_gpu_ids()
    for gpu in gpus:
        if lock := try_lock(locks / quote(f"{place}-{gpu}", safe="")):
            share.held.enter_context(lock)
            taken.append(gpu)
        if len(taken) == (len(gpus) if chosen else min(run.hardware.gpus_per_node, len(gpus))):
            share.variables = {"CUDA_VISIBLE_DEVICES": ",".join(taken)} if is_cuda else {}
            return share
    share.held.close()
    return None if gpus else share
