"""The tests' side of skyrl_oracle.py."""

import atexit
import json
import os
import subprocess
from functools import cache

from tests.helpers import RIGS, ROOT, require_rig

RIG = ROOT / ".rigs" / "skyrl"


@cache
def _oracle(version):
    """One process for all tests, as importing SkyRL takes far longer than they do."""
    command = [RIG / "env" / "bin" / "python", RIGS / "skyrl_oracle.py", version]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, **pipes, text=True, cwd=RIG, env=variables)
    atexit.register(process.communicate)
    return process


def ask(version, **request):
    require_rig((RIG / ".installed").exists(), "SkyRL is not installed: run `make rigs`")
    oracle = _oracle(version)
    print(json.dumps(request), file=oracle.stdin, flush=True)
    line = oracle.stdout.readline()
    assert line, "the oracle died: see its standard error"
    return json.loads(line)


def accepted(version, args, **request):
    reply = ask(version, args=args, **request)
    assert "refusal" not in reply, f"{reply['refusal']}\n{args}"
    return reply


def resolved(job):
    """SkyRL's config after its parser and validator, by dotted key."""
    return accepted(job.run.backend.version, job.command.args)["config"]


def computed(job, batch):
    return accepted(job.run.backend.version, job.command.args, batch=batch)


def folder_of(version):
    """The folder that holds a release's package."""
    releases = RIG.with_name("skyrl-releases")
    is_there = all((rig / ".installed").exists() for rig in (RIG, releases))
    require_rig(is_there, "SkyRL is not installed: run `make rigs`")
    return {"0.4.0": RIG / "env/lib/python3.12/site-packages", "0.3.1": RIG / "legacy"}.get(version, releases / version)
