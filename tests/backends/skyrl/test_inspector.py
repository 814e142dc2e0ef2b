"""`rlrun doctor` and `--deep` on the real SkyRL."""

import json
from pathlib import Path

import pytest

from tests.helpers import findings, fixed, job, plan, require_rig, write_site
from tests.rigs.skyrl_client import RIG

pytestmark = pytest.mark.heavy

SKYRL = ("backend=skyrl", "model=qwen3_4b", "env=gsm8k", "hardware=1x8h100")
CONFIG = Path("skyrl/train/config/config.py")


def use_rig(**settings):
    require_rig((RIG / ".installed").exists(), "SkyRL is not installed: run `make rigs`")
    write_site(json.dumps({"backends": {"skyrl": {"python": str(RIG / "env/bin/python"), **settings}}}))


@pytest.fixture
def fork(tmp_path):
    """A checkout with one key more, one key less, and a rule of its own. All its other files are links."""
    checkout = tmp_path / "fork"
    use_rig(checkout=str(checkout))
    (packages,) = (RIG / "env/lib").glob("python3.12/site-packages")
    for folder in reversed(CONFIG.parents[:-1]):
        (checkout / folder).mkdir(parents=True)
        for entry in (packages / folder).iterdir():
            if folder / entry.name not in (CONFIG, *CONFIG.parents) and entry.name != "__pycache__":
                (checkout / folder / entry.name).symlink_to(entry)
    source = (packages / CONFIG).read_text().replace("    dump_data_batch: bool = False", "    patience: int = 3")
    source = source.replace("    entropy_loss_coef: float = 0.01", "")
    copy = "            self.ref.model.path = self.policy.model.path\n"
    (checkout / CONFIG).write_text(source.replace(copy, f"{copy}        assert self.patience < 9, 'too patient'\n"))


def test_planning_and_the_doctor_read_a_forks_keys(rlrun, fork):
    added, dropped = "native.skyrl.trainer.patience=5", "native.skyrl.trainer.dump_data_batch=true"
    assert not findings(*SKYRL, added, code="unknown-key")
    before = job(*SKYRL, added).id
    rlrun("doctor", "skyrl", "--json")
    assert not findings(*SKYRL, added, code="unknown-key")
    assert job(*SKYRL, added).id == before
    assert "is not a key of your SkyRL 0.4.0" in fixed("unknown-key", *SKYRL, dropped).message
    fixed("bad-value", *SKYRL, "native.skyrl.trainer.patience=long")
    (lost,) = findings(*SKYRL, "algorithm.entropy_bonus=0.01", level="error")
    assert (lost.code, lost.keys) == ("unsupported", ("algorithm.entropy_bonus",))


@pytest.mark.slow
def test_deep_applies_a_forks_own_rule_and_leaves_an_entry_points_keys_alone(fork):
    own = ("backend.entrypoint=my.main", "native.skyrl.trainer.only_mine=1")
    runs = plan(*SKYRL, *own, "native.skyrl.trainer.patience=5,9", multirun=True, deep=True).runs
    refusals = [[found.message for found in run.findings if found.code == "refused-by-framework"] for run in runs]
    assert refusals[0] == []
    assert "too patient" in refusals[1][0]


@pytest.mark.slow
def test_the_old_version_is_read_and_asked(rlrun):
    old = (*SKYRL, "backend.version=0.3.1")
    use_rig(versions={"0.3.1": {"variables": {"PYTHONPATH": str(RIG / "legacy")}}})
    rlrun("doctor", "skyrl", "--json")
    assert "your SkyRL 0.3.1" in fixed("unknown-key", *old, "native.skyrl.generator.max_num_seq=8").message
    assert findings(*old, deep=True, code="deep-passed")
