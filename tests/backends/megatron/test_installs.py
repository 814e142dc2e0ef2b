"""Planning for the user's own Megatron-LM, whose flags are read from its source."""

import os

import pytest

from rlrun.backends.megatron.versions import V0_21_0
from tests.helpers import findings, job, megatron_flags, the_error, typed, write

RUN = ("model=qwen3_4b", "env=copy", "backend=megatron", "hardware=1x8h100")
GENERATED = """
def add_ours(parser):
    from megatron.training.config import OurConfig
    exclude = ["hidden_one"]
    ArgumentGroupFactory(OurConfig, exclude=exclude).build_group(parser)
"""
CONFIG = """
class Kernel(enum.Enum):
    fast = 1
    safe = 2

class Base:
    our_depth: int | None = None

class OurConfig(Base):
    our_kernel: Kernel = Kernel.fast
    our_modes: Optional[List[Literal["a", "b"]]] = None
    our_fusion: bool = True
    renamed: bool = field(default=False, metadata={"argparse_meta": {"arg_names": ["--our-switch"]}})
    hidden_one: int = 0
"""


def tree(without=()):
    names = (name for name in V0_21_0.table().names if name not in without)
    declared = "".join(f"group.add_argument('--{name}', nargs='?')\n" for name in names)
    write("mlm/megatron/training/arguments.py", declared + GENERATED)
    write("mlm/megatron/training/config/__init__.py", "from .ours import OurConfig")
    write("mlm/megatron/training/config/ours.py", CONFIG)
    write("mlm/megatron/core/package_info.py", "MAJOR = 0\nMINOR = 17\nPATCH = 1\n")
    write("mlm/megatron/rl/__init__.py", "raise SystemExit")
    return (*RUN, typed("backend.checkout", str(write("mlm/train_rl.py", "").parent)))


def test_the_flags_of_a_config_class_are_known():
    run = tree()
    good = ("our-depth=2", "our-kernel=safe", "our-modes=[a,b]", "no-our-fusion=true", "our-switch=true")
    assert job(*run, *(f"native.megatron.{flag}" for flag in good)).run.backend.version == "0.17.1"
    for flag in ("our-depth=deep", "our-kernel=slow", "our-modes=[c]"):
        assert the_error(*run, f"native.megatron.{flag}").code == "bad-value"
    for flag in ("our-fusion=true", "renamed=true", "hidden-one=1"):
        assert the_error(*run, f"native.megatron.{flag}").code == "unknown-key"
    assert not findings(*run, code="unverified-version")


def test_a_flag_that_the_tree_lacks_is_left_out_or_its_setting_is_refused():
    run = tree(without=("rl-persist-cuda-graphs", "rl-partial-rollouts"))
    assert "rl-persist-cuda-graphs" not in megatron_flags(job(*run).command.args)
    assert "it has no --rl-partial-rollouts" in the_error(*run, "rollout.partial=true").message


def test_the_recorded_checkout_gives_the_run_that_the_recorded_table_does():
    if not (checkout := os.environ.get("RLRUN_TEST_MEGATRON")):
        pytest.skip("RLRUN_TEST_MEGATRON does not name a checkout of Megatron-LM")
    read, recorded = job(*RUN, typed("backend.checkout", checkout)), job(*RUN)
    assert read.run.installed
    assert (read.id, read.run.backend.version, read.command.args) == (recorded.id, "0.21.0", recorded.command.args)
