"""A copy is never more readable than its source, and all else follows the umask."""

import os
from pathlib import Path

import pytest

from rlrun.runtime.files import permissions_for_copy
from rlrun.store.freeze import freeze
from tests.backends.stand_in_runs import custom_env
from tests.helpers import TINY, job, write


@pytest.fixture(params=[0o002, 0o077])
def umask(request):
    before = os.umask(request.param)
    yield request.param
    os.umask(before)


def mode(path):
    return Path(path).stat().st_mode & 0o777


def frozen(*overrides):
    planned = job("model=tiny", "algorithm.prompts_per_step=4", *overrides)
    freeze(planned, fresh=False)
    return planned.directory / "env"


def test_data_and_rewards(umask):
    env = custom_env()
    for name in ("train.jsonl", "eval.jsonl", "reward.py"):
        os.chmod(name, 0o666)
    open_run = frozen(*env)
    assert [mode(open_run / name) for name in ("train.jsonl", "code/reward.py")] == [0o444 & ~umask, 0o666 & ~umask]
    for name in ("train.jsonl", "reward.py"):
        os.chmod(name, 0o600)
    private = frozen(*env, "run.seed=1")
    found = [mode(private / name) for name in ("train.jsonl", "eval.jsonl", "code/reward.py")]
    assert found == [0o400, 0o444 & ~umask, 0o600]


def test_another_group_gets_nothing(monkeypatch):
    source = write("rows", "")
    source.chmod(0o640)
    assert permissions_for_copy(source, Path()) == 0o640
    monkeypatch.setattr(os, "getegid", lambda: source.stat().st_gid + 1)
    assert permissions_for_copy(source, Path()) == 0o600


def test_files_of_secrets_are_not_copied():
    for name in (".env", ".env.local", "prod.env", ".envrc", ".netrc", ".ssh/id", "env.py", "words.txt"):
        write(f"helpers/{name}", "")
    assert sorted(os.listdir(frozen(*custom_env(), "env.include=[helpers]") / "code/helpers")) == [
        "env.py",
        "words.txt",
    ]


@pytest.mark.heavy
@pytest.mark.parametrize("umask", [0o002], indirect=True)
def test_weights(umask, train, rlrun):
    (run,) = train(*TINY, "run.steps=1", "model.lora.rank=2", "--json").json["runs"]
    assert rlrun("export", run["id"], "exported").status == 0
    assert [mode(path) for path in Path().rglob("*.safetensors")] == [0o664] * 3
