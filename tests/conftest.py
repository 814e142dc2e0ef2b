import json
import os
from typing import NamedTuple

import pytest

from rlrun.cli.main import main
from tests import helpers

HF_HOME = os.environ.get("HF_HOME") or os.path.expanduser(
    f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
)
# Tests run side by side, where torch's spinning threads make each other ten times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="leave out the heavy tests, and skip any that needs a rig")
    parser.addoption("--full", action="store_true", help="run the slow cases, and random tests at their full counts")


def pytest_collection_modifyitems(config, items):
    # Real training takes longest, so it starts first and the other tests run beside it.
    items.sort(key=lambda item: item.path.parent.name != "training")
    left_out = set() if config.getoption("--full") else {"slow"}
    if config.getoption("--fast"):
        left_out.add("heavy")
        helpers.USE_RIGS = False
    config.hook.pytest_deselected(items=[item for item in items if not left_out.isdisjoint(item.keywords)])
    items[:] = [item for item in items if left_out.isdisjoint(item.keywords)]


@pytest.fixture
def samples(request):
    """`samples(20, 200)` is the number of random cases to try: the second under --full."""
    return lambda quick, full: full if request.config.getoption("--full") else quick


@pytest.fixture(autouse=True)
def new_user(tmp_path, monkeypatch):
    """Every test starts in an empty folder, with no site file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    # Saved hub data would change run ids, but models are too large to fetch for each test.
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("RLRUN_SITE", "TP", "PP", "CHECKPOINT", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def no_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def rlrun(capfd):
    def call(*arguments):
        capfd.readouterr()
        return Result(main([os.fspath(argument) for argument in arguments]), *capfd.readouterr())

    return call


@pytest.fixture
def train(rlrun):
    return lambda *arguments: rlrun("train", *arguments)
