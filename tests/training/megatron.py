"""Real Megatron-RL and Megatron Bridge on a CPU, for those who have a checkout of Megatron-LM."""

import os
import sys
from pathlib import Path

import pytest

from tests.helpers import RIGS, ROOT, require_rig, typed
from tests.launch.cluster import MARK

RIG = ROOT / ".rigs" / "megatron-train"


def checkout():
    if not (folder := os.environ.get("RLRUN_TEST_MEGATRON")):
        pytest.skip("no registry has Megatron-RL: set RLRUN_TEST_MEGATRON to a checkout of Megatron-LM")
    require_rig((RIG / ".installed").exists(), "Megatron-RL's packages are not installed: run `make rigs`")
    return ROOT / Path(folder).expanduser()


def overrides():
    return [
        "backend=megatron",
        typed("backend.checkout", str(checkout())),
        typed("backend.python", str(RIG / "bin" / "python")),
        typed("backend.variables.PYTHONPATH", str(RIGS / "megatron_cpu")),
        typed("backend.variables.PYTHONPYCACHEPREFIX", str(RIG / "pycache")),  # And not in the checkout.
        "backend.variables.OMP_NUM_THREADS=1",
        "native.megatron.inference-dynamic-batching-buffer-size-gb=0.01",
    ]


_LISTENING = """
import contextlib, json, os, sys, psutil
(rig, mark), found = sys.argv[1:], set()
for process in psutil.process_iter():
    with contextlib.suppress(psutil.Error, IndexError):
        if process.cmdline()[0].startswith(rig) and process.environ().get(mark) == os.environ[mark]:
            found |= {tuple(one.laddr) for one in process.net_connections("tcp") if one.status == "LISTEN"}
print(json.dumps(sorted(found)))
"""


def listening(cluster, host):
    """The addresses and ports on which this test's torchruns, ranks and engines listen."""
    return cluster.call(sys.executable, "-c", _LISTENING, RIG, MARK, host=host).json
