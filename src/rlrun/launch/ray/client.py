"""Ray's Jobs API, over plain HTTP: its SDK would have to match the cluster's version, and lets $RAY_ADDRESS win."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrun.findings import RlrunError, error

_TIMEOUT_SECONDS = 60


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

        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(
                f"{self.address}/api/jobs/{path}", data, {"Content-Type": "application/json"}
            )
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
