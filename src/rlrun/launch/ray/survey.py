"""A short job that asks each node of a Ray cluster whether it sees the run root."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlrun.findings import RlrunError, error
from rlrun.launch.ray.client import JobsApi, RayError
from rlrun.store.submissions import SUBMISSIONS_FOLDER, writing_to

_PATIENCE_SECONDS = 300
_PROGRAM = """\
import json, os, ray, sys
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
ray.init(log_to_driver=False, logging_level="error")
mark, nodes = os.fsdecode(bytes.fromhex(sys.argv[1])), [node for node in ray.nodes() if node["Alive"]]
look = ray.remote(num_cpus=0)(lambda: os.path.exists(mark) and os.access(os.path.dirname(mark), os.W_OK))
sees = ray.get([look.options(scheduling_strategy=On(node["NodeID"], soft=False)).remote() for node in nodes])
blind = [node["NodeManagerHostname"] for node, seen in zip(nodes, sees) if not seen]
free = ray.available_resources()
print("rlrun-survey", json.dumps({"blind": blind, "gpus": int(free.get("GPU", 0)), "cpus": int(free.get("CPU", 0))}))
"""


@dataclass(frozen=True)
class Capacity:
    """What is free now."""

    gpus: int
    cpus: int


def survey(api: JobsApi, root: Path, pythons: Sequence[str]) -> Capacity:
    """It runs in the first of `pythons` that has Ray."""
    job_id = f"rlrun-survey-{secrets.token_hex(4)}"
    with _mark(root, job_id) as mark:
        start = f'exec "$python" -c {shlex.quote(_PROGRAM)} {bytes(mark).hex()}'
        missing = "echo No interpreter here has Ray.; exit 1"
        api.submit(
            job_id, f'for python in {shlex.join(pythons)}; do "$python" -c "import ray" && {start}; done; {missing}'
        )
        _await_end(api, job_id)
    log = api.logs(job_id)
    if not (answer := re.search(r"^rlrun-survey (\{.*\})", log, re.MULTILINE)):
        said = log.strip().rpartition("\n")[2].rstrip(".")
        fix = f"backend.python must have the cluster's Ray; `ray job logs {job_id}` says more."
        raise RayError(f"A test job failed on Ray at {api.address}: {said}", fix, "backend.python")
    found = json.loads(answer[1])
    if found["blind"]:
        message = (
            f"run.root is {root}, which is not shared with Ray's {', '.join(sorted(set(found['blind'])))}. Every node "
            "must be able to write to it, under the same path. Add run.root=PATH on a shared file system."
        )
        raise RlrunError(error("root-not-shared", message, "run.root"))
    return Capacity(found["gpus"], found["cpus"])


@contextlib.contextmanager
def _mark(root: Path, name: str) -> Iterator[Path]:
    mark = root / SUBMISSIONS_FOLDER / name
    with writing_to(root):
        mark.touch()
    try:
        yield mark
    finally:
        mark.unlink(missing_ok=True)


def _await_end(api: JobsApi, job_id: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (api.info(job_id) or {}).get("status") in ("PENDING", "RUNNING"):
        if time.monotonic() > deadline:
            api.stop(job_id)
            complaint = f"A test job did not end within {_PATIENCE_SECONDS} s on Ray at {api.address}"
            raise RayError(complaint, "See its dashboard.")
        time.sleep(0.5)
