import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.helpers import RIGS, TRAIN, alive, require_rig, write
from tests.launch.cluster import MARK, RAY_PYTHON, Cluster


@pytest.fixture(autouse=True)
def marked_processes(tmp_path, monkeypatch):
    monkeypatch.setenv(MARK, str(tmp_path))


@pytest.fixture(scope="session")
def cluster():
    started = Cluster()
    yield started
    started.close()


@pytest.fixture
def slurm(cluster, monkeypatch):
    """An idle cluster. Its nodes claim 64 cores, but share this machine's."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield cluster
    cluster.clear()


@pytest.fixture
def quiet_ray(cluster, tmp_path, monkeypatch):
    """Ray asks cloud metadata servers and its own for things, unless it finds these. The rig has no route out, too."""
    require_rig(RAY_PYTHON.exists(), "Ray is not installed: run `make rigs`")
    monkeypatch.setenv("HOME", str(write(tmp_path / "home" / "ray_bootstrap_config.yaml", "{}").parent))
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "http://127.0.0.1:9/")


@pytest.fixture
def hub(cluster, tmp_path, monkeypatch):
    """A hub on the login node's loopback, which serves the folder `hub`, and an empty download cache."""
    command = cluster.on("login", sys.executable, RIGS / "hub.py", tmp_path / "hub")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={"PATH": os.environ["PATH"]}) as server:
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", server.stdout.readline().strip())
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf home"))
        yield
        server.terminate()


@pytest.fixture
def background():
    """Starts `train` in a process group of its own, as a shell does, and ends what a failed test leaves."""
    started = []

    def start(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        started.append(psutil.Popen([*TRAIN, *arguments], start_new_session=True, preexec_fn=restore, **options))
        return started[-1]

    yield start
    for process in alive(started):
        os.killpg(process.pid, signal.SIGKILL)
