"""Ray's Jobs API, and a short job that asks each node whether it sees the run root or the download cache.

The API is called over plain HTTP: Ray's SDK would have to match the cluster's version, and lets $RAY_ADDRESS win.
"""

from __future__ import annotations

import json
import os
import re
import secrets
import shlex
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrun.findings import RlrunError, error
from rlrun.store.submissions import SUBMISSIONS_FOLDER, writing_to

_TIMEOUT_SECONDS = 60
_SURVEY_TIMEOUT_SECONDS = 300
_PROGRAM = """\
import json, os, ray, sys
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
ray.init(log_to_driver=False, logging_level="error")
mark, nodes = os.fsdecode(bytes.fromhex(sys.argv[1])), [node for node in ray.nodes() if node["Alive"]]
is_cache = "cache" in sys.argv[2:]
@ray.remote(num_cpus=0)
def look():
    own = os.environ.get("HF_HUB_CACHE") or (os.environ.get("HF_HOME") and os.environ["HF_HOME"] + "/hub")
    path = os.path.join(own, os.path.basename(mark)) if own and is_cache else mark
    return os.path.exists(path) and os.access(os.path.dirname(path), os.W_OK)
sees = ray.get([look.options(scheduling_strategy=On(node["NodeID"], soft=False)).remote() for node in nodes])
blind = [node["NodeManagerHostname"] for node, seen in zip(nodes, sees) if not seen]
free = ray.available_resources()
print("rlrun-survey", json.dumps({"blind": blind, "gpus": int(free.get("GPU", 0)), "cpus": int(free.get("CPU", 0))}))
"""


class RayError(RlrunError):
    """Ray's dashboard could not be reached, or refused a request."""

    def __init__(self, complaint: str, fix: str, key: str = "launcher.address") -> None:
        self.complaint = complaint
        super().__init__(error("ray-failed", f"{complaint}. {fix}", key))


@dataclass(frozen=True)
class JobsApi:
    """A client for one cluster's Jobs API."""

    address: str
    token_file: str | None

    def submit(self, job_id: str, entrypoint: str, **fields: object) -> None:
        if self._request("", {"submission_id": job_id, "entrypoint": entrypoint, **fields}) is None:
            raise self._not_ray()

    def info(self, job_id: str) -> dict[str, Any] | None:
        return self._request(job_id)

    def logs(self, job_id: str) -> str:
        return str((self._request(f"{job_id}/logs") or {}).get("logs", ""))

    def stop(self, job_id: str) -> None:
        self._request(f"{job_id}/stop", {})

    def _request(self, path: str, body: object = None) -> dict[str, Any] | None:
        """Send a request and return its answer, or None for a 404."""
        import http.client
        import urllib.error
        import urllib.request

        url, data = f"{self.address}/api/jobs/{path}", None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
            if token := self._token():
                request.add_unredirected_header("Authorization", f"Bearer {token}")
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                answer: dict[str, Any] = json.load(response)
        except urllib.error.HTTPError as problem:
            if problem.code == 404:
                return None
            if problem.code in (401, 403):
                complaint = f"Ray at {self.address} {'refused the' if self._token() else 'wants a'} token"
                fix = "Set launcher.token_file to the file that holds it, or export RAY_AUTH_TOKEN."
                raise RayError(complaint, fix, "launcher.token_file") from None
            said = problem.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise RayError(f"Ray at {self.address} answered {problem.code}: {said}", "See its dashboard.") from None
        except (ValueError, http.client.HTTPException):
            raise self._not_ray() from None
        except OSError as problem:
            complaint = f"Ray at {self.address} cannot be reached: {getattr(problem, 'reason', problem)}"
            raise RayError(complaint, "Check launcher.address, and that the cluster is up.") from None
        return answer

    def _not_ray(self) -> RayError:
        fix = "launcher.address is the dashboard's URL, whose port is usually 8265."
        return RayError(f"{self.address} is not Ray's Jobs API", fix)

    def _token(self) -> str:
        if not self.token_file and os.environ.get("RAY_AUTH_TOKEN"):
            return os.environ["RAY_AUTH_TOKEN"].strip()
        named = self.token_file or os.environ.get("RAY_AUTH_TOKEN_PATH")
        try:
            return Path(named or Path.home() / ".ray" / "auth_token").read_text("utf-8-sig", "replace").strip()
        except OSError as problem:
            if not named:
                return ""
            complaint = f"Ray's token file {named} cannot be read: {problem.strerror}"
            raise RayError(complaint, "Set launcher.token_file.", "launcher.token_file") from None


@dataclass(frozen=True)
class Capacity:
    """The GPUs and CPUs that are free on the cluster now."""

    gpus: int
    cpus: int


def survey(api: JobsApi, root: Path, pythons: Sequence[str]) -> Capacity:
    mark = root / SUBMISSIONS_FOLDER / f"rlrun-survey-{secrets.token_hex(4)}"
    with writing_to(root):
        mark.touch()
    try:
        found = _ask(api, pythons, mark)
    finally:
        mark.unlink(missing_ok=True)
    if found["blind"]:
        message = (
            f"run.root is {root}, which is not shared with Ray's {', '.join(sorted(set(found['blind'])))}. Every node "
            "must be able to write to it, under the same path. Add run.root=PATH on a shared file system."
        )
        raise RlrunError(error("root-not-shared", message, "run.root"))
    return Capacity(found["gpus"], found["cpus"])


def uses_cache(api: JobsApi, pythons: Sequence[str], cache: Path, *, is_named_by_the_run: bool) -> bool:
    """Return whether all nodes use this cache. As in `run.sh`, a node keeps its own unless the run names one."""
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cache, prefix=".rlrun-") as mark:
            return not _ask(api, pythons, Path(mark.name), "" if is_named_by_the_run else "cache")["blind"]
    except OSError:
        return False


def _ask(api: JobsApi, pythons: Sequence[str], mark: Path, kind: str = "") -> Any:
    """Run the survey in the first of `pythons` that has Ray, and return its answer."""
    job_id = f"rlrun-survey-{secrets.token_hex(4)}"
    start = f'exec "$python" -c {shlex.quote(_PROGRAM)} {bytes(mark).hex()} {kind}'
    missing = "echo No interpreter here has Ray.; exit 1"
    api.submit(job_id, f'for python in {shlex.join(pythons)}; do "$python" -c "import ray" && {start}; done; {missing}')
    deadline = time.monotonic() + _SURVEY_TIMEOUT_SECONDS
    while (api.info(job_id) or {}).get("status") in ("PENDING", "RUNNING"):
        if time.monotonic() > deadline:
            api.stop(job_id)
            complaint = f"A test job did not end within {_SURVEY_TIMEOUT_SECONDS} s on Ray at {api.address}"
            raise RayError(complaint, "See its dashboard.")
        time.sleep(0.5)
    log = api.logs(job_id)
    if not (answer := re.search(r"^rlrun-survey (\{.*\})", log, re.MULTILINE)):
        said = log.strip().rpartition("\n")[2].rstrip(".")
        fix = f"backend.python must have the cluster's Ray; `ray job logs {job_id}` says more."
        raise RayError(f"A test job failed on Ray at {api.address}: {said}", fix, "backend.python")
    return json.loads(answer[1])
