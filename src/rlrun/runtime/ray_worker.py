"""The workers of a Ray cluster that rlrun did not start. They come through `run.sh`, to get what the driver has."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rlrun.runtime import environment, network, proxies
from rlrun.runtime.launch_spec import SCRIPT_FILE, read_launch_spec
from rlrun.runtime.mailbox import Mailbox

_LIST_NODES = """\
import ray
ray.init(log_to_driver=False, logging_level="error")
for node in ray.nodes():
    print("rlrun-node", node["NodeManagerAddress"], node["NodeManagerHostname"])
"""


def equip(run_dir: Path, attempt: int) -> None:
    """In the driver. A runtime env's variables are shown to every token holder, and expanded; run.sh sets them."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    python = shlex.join(["sh", str(run_dir / SCRIPT_FILE), "--python", str(attempt)])
    config["runtime_env"] = {**(config.get("runtime_env") or {}), "py_executable": python}
    os.environ.update(RAY_JOB_CONFIG_JSON_ENV_VAR=json.dumps(config), RAY_OVERRIDE_JOB_RUNTIME_ENV="1")


def cluster_hosts(python: str, seconds: float) -> list[str]:
    """The addresses and names of the cluster's nodes. If Ray cannot be asked, the trainer will say why."""
    try:
        listing = subprocess.run([python, "-c", _LIST_NODES], capture_output=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        return []
    lines = (line.split() for line in listing.stdout.splitlines())
    return [host for words in lines if words[:1] == ["rlrun-node"] for host in words[1:]]


def become(run_dir: Path, attempt: int, command: Sequence[str]) -> NoReturn:
    environment.prepare(command[0], read_launch_spec(run_dir).variables)
    if proxies.is_set():
        proxies.bypass([*network.own_hosts(), *Mailbox(run_dir, attempt).hosts()])
    os.execvp(command[0], list(command))
