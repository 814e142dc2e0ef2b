"""Ray for one attempt: a private cluster that rlrun starts, or the workers of a cluster that exists already."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rlrun.runtime import environment, processes
from rlrun.runtime.files import read_end, write_atomically
from rlrun.runtime.launch_spec import SCRIPT_FILE, LaunchSpec, read_launch_spec
from rlrun.runtime.mailbox import HEAD, Mailbox
from rlrun.runtime.secrets import Redactor

_OUTPUT_FILE = "ray-start.log"
_KEPT_LOGS = (_OUTPUT_FILE, *(f"session_latest/logs/{name}.*" for name in ("raylet", "gcs_server", "dashboard_agent")))
_KEPT_BYTES = 1_000_000
_HEAD_ONLY = ("--include-dashboard", "--port", "--redis-shard-ports")
_HAS_GRPC = "import importlib.util, sys; sys.exit(importlib.util.find_spec('grpc') is None)"
_HAS_TOKENS = """\
import importlib.metadata, sys
sys.exit(3 * ([int(part) for part in importlib.metadata.version("ray").split(".")[:2]] < [2, 52]))
"""
_UNTIL_COMPLETE = """\
import ray, sys, time
ray.init(log_to_driver=False, logging_level="error")
nodes, gpus = map(int, sys.argv[1:])
while sum(node["Alive"] for node in ray.nodes()) < nodes or ray.cluster_resources().get("GPU", 0) < gpus:
    time.sleep(0.5)
"""
_LIST_NODES = """\
import ray
ray.init(log_to_driver=False, logging_level="error")
for node in ray.nodes():
    print("rlrun-node", node["NodeManagerAddress"], node["NodeManagerHostname"])
"""


class PrivateRay:
    """This node's part of an attempt's own Ray cluster, whose ports, token and temp folder let it share a node."""

    def __init__(self, python: str, spec: LaunchSpec, mailbox: Mailbox) -> None:
        self._python, self._spec, self._mailbox = python, spec, mailbox
        # With one node Ray is left to choose, as it would under the framework's own `ray.init`.
        self._host = environment.own_address(spec.interface) if spec.nodes > 1 or spec.interface else None
        self._port = 0
        # A socket's path has room for 107 bytes, and Ray takes 60; a job's $TMPDIR is often too long.
        self._temp = Path(tempfile.mkdtemp(prefix="ray-", dir=os.environ.get("RAY_TMPDIR") or "/tmp"))
        self._folders = [self._temp]
        os.environ.pop("RAY_AUTH_TOKEN", None)
        os.environ.pop("RAY_API_SERVER_ADDRESS", None)
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(mailbox.path / "token"))
        # Otherwise Ray starts a worker for each of its logical CPUs at once, and times out on a small allocation.
        for name in ("RAY_enable_worker_prestart", "RAY_prestart_worker_first_driver"):
            os.environ.setdefault(name, "0")

    def start_head(self) -> processes.Process:
        write_atomically(self._mailbox.path / "token", secrets.token_hex(32), mode=0o600)
        if subprocess.run([self._python, "-c", _HAS_TOKENS], stderr=subprocess.DEVNULL).returncode == 3:
            self._do_without_a_token()
        self._port, dashboard, client = environment.free_ports(3)
        os.environ["RAY_ADDRESS"] = f"{self._host or '127.0.0.1'}:{self._port}"
        ports = [f"--port={self._port}", f"--dashboard-port={dashboard}"]
        # With grpc, Ray starts a client server, by default on one fixed port; without it, Ray refuses the option.
        if subprocess.run([self._python, "-c", _HAS_GRPC]).returncode == 0:
            ports.append(f"--ray-client-server-port={client}")
        return self._start("--head", f"--temp-dir={self._temp}", *ports)

    def is_listening(self) -> bool:
        with contextlib.suppress(OSError), socket.create_connection((self._host or "127.0.0.1", self._port), 1):
            return (self._temp / "ray_current_cluster").exists()
        return False

    def announce(self) -> None:
        self._mailbox.post(HEAD, {"address": os.environ["RAY_ADDRESS"], "temp": str(self._temp)})

    def join(self) -> processes.Process:
        head = self._mailbox.read(HEAD)
        os.environ["RAY_ADDRESS"] = head["address"]
        # Every node uses the head's folder name.
        with contextlib.suppress(FileExistsError):
            Path(head["temp"]).mkdir(mode=0o700)
            self._folders.append(Path(head["temp"]))
        return self._start(f"--address={head['address']}")

    def start_readiness_check(self) -> processes.Process:
        """Start a process that exits once every node and GPU has registered."""
        spec = self._spec
        return self._spawn(["-c", _UNTIL_COMPLETE, str(spec.nodes), str(spec.nodes * spec.gpus_per_node)])

    def output(self) -> bytes:
        return read_end(self._temp / _OUTPUT_FILE, 4096)

    def keep_logs(self, destination: Path, redactor: Redactor) -> None:
        """Copy Ray's logs out of the temp folder, which is on this node's own disk and is about to be removed."""
        destination.mkdir(parents=True, exist_ok=True)
        for log in (log for folder in self._folders for pattern in _KEPT_LOGS for log in folder.glob(pattern)):
            (destination / log.name).write_bytes(redactor.masked(read_end(log, _KEPT_BYTES)))

    def remove(self) -> None:
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _do_without_a_token(self) -> None:
        if self._host:
            print("rlrun: Ray before 2.52 has no token, so it is open to whoever can reach these nodes.", flush=True)
        else:  # Despite its name, this makes Ray listen on loopback alone, on any system.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

    def _start(self, *role: str) -> processes.Process:
        gpus = self._spec.gpus_per_node
        # Frameworks reserve several logical CPUs beside each GPU, and wait for ever if there are too few.
        cpus = max(int(os.environ.get("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1), 4 * gpus + 16)
        options = ["--block", "--disable-usage-stats", f"--num-gpus={gpus}", f"--num-cpus={cpus}"]
        options += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        options += [f"--node-ip-address={self._host}"] if self._host else []
        options += [word for word in self._spec.ray_start if "--head" in role or not word.startswith(_HEAD_ONLY)]
        return self._spawn(["-m", "ray.scripts.scripts", "start", *role, *options])

    def _spawn(self, arguments: list[str]) -> processes.Process:
        with (self._temp / _OUTPUT_FILE).open("ab") as output:
            return processes.start([self._python, *arguments], output)


def route_workers(run_dir: Path, attempt: int) -> None:
    """Make an existing cluster start this driver's workers through `run.sh`, so that they get its variables.

    A runtime env's variables would be expanded, and shown to every token holder.
    """
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    python = shlex.join(["sh", str(run_dir / SCRIPT_FILE), "--python", str(attempt)])
    config["runtime_env"] = {**(config.get("runtime_env") or {}), "py_executable": python}
    os.environ.update(RAY_JOB_CONFIG_JSON_ENV_VAR=json.dumps(config), RAY_OVERRIDE_JOB_RUNTIME_ENV="1")


def cluster_hosts(python: str, seconds: float) -> list[str]:
    """Return the addresses and names of the cluster's nodes. If Ray cannot be asked, the trainer will say why."""
    try:
        listing = subprocess.run([python, "-c", _LIST_NODES], capture_output=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        return []
    lines = (line.split() for line in listing.stdout.splitlines())
    return [host for words in lines if words[:1] == ["rlrun-node"] for host in words[1:]]


def exec_worker(run_dir: Path, attempt: int, command: Sequence[str]) -> NoReturn:
    environment.prepare(command[0], read_launch_spec(run_dir).variables)
    if environment.has_proxy():
        environment.bypass_proxy([*environment.own_hosts(), *Mailbox(run_dir, attempt).hosts()])
    os.execvp(command[0], list(command))
