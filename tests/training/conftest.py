import shutil
import tempfile
from pathlib import Path

import pytest

from rlrun.store.checkpoints import whole_checkpoints
from rlrun.store.folder import RunFolder
from tests.launch.conftest import cluster, marked_processes, slurm  # noqa: F401


class Node:
    """A node of the SLURM rig. It has no route out, which the frameworks would use as they start."""

    def __init__(self, cluster):  # noqa: F811
        self._cluster = cluster

    def train(self, *overrides):
        """With the local launcher. Gives the run's folder."""
        result = self._cluster.rlrun("train", *overrides, "launcher=local", "--json", host="n1")
        (run,) = result.json["runs"]
        assert result.status == 0, f"{result.json['findings']}{run['findings']}\n{result.err}"
        return self._done(run)

    def submit(self, *overrides):
        (run,) = self._cluster.submit(*overrides, "launcher=slurm")
        self._cluster.drain(1500)
        return self._done(run)

    def export(self, folder, target):
        result = self._cluster.rlrun("export", folder.name, target, host="n1")
        assert result.status == 0, result.out + result.err
        return target

    def checkpoints(self, folder):
        stored = RunFolder(folder)
        return [checkpoint.step for checkpoint in whole_checkpoints(stored, stored.read())]

    def _done(self, run):
        (status,) = self._cluster.status(run["id"])
        assert status["state"] == "done", self._cluster.rlrun("logs", run["id"]).out
        return Path(run["dir"])


@pytest.fixture
def node(slurm, tmp_path, monkeypatch):  # noqa: F811
    # A killed Ray leaves its folder, and pytest's own has too long a path for Ray's sockets.
    ray_folder = tempfile.mkdtemp(prefix="r")
    monkeypatch.setenv("RAY_TMPDIR", ray_folder)
    monkeypatch.setenv("TMPDIR", ray_folder)  # The GPUs' locks are here, and every worker's node has the same name.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Each of Ray's actors would compile all again.
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(tmp_path, "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks cloud metadata servers.
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "http://127.0.0.1:9/")
    yield Node(slurm)
    shutil.rmtree(ray_folder, ignore_errors=True)
