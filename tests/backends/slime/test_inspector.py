"""`rlrun doctor` and `--deep`, on a stand-in that parses as slime does: in turns, ignoring what it does not know."""

import importlib
import sys

import pytest

from rlrun.backends.framework import SHARED_ADAPTER_FOLDER
from rlrun.backends.slime.versions import V0_3_1
from tests.helpers import findings, fixed, job, the_error, write, write_site

SLIME = ("model=qwen3_4b", "env=copy", "backend=slime", "hardware=1x8h100")
ARGUMENTS = """
    import argparse, enum, json, os

    Kernel = enum.Enum("Kernel", "flash fused")

    def parse_args():
        engines = argparse.ArgumentParser(add_help=False)
        engines.add_argument("--sglang-new-cache", type=float)
        engines.add_argument("--sglang-mem-fraction-static", type=float)
        engines.parse_known_args()
        main = argparse.ArgumentParser(allow_abbrev=False, conflict_handler="resolve")
        for name in {names}:
            main.add_argument("--" + name, nargs="?")
        main.add_argument("--rollout-batch-size", type=int, required=True)
        main.add_argument("--attention-backend", type=Kernel.__getitem__, choices=list(Kernel))
        main.add_argument("--new-loss", action="store_true")
        main.add_argument("--new-ids", type=int, nargs="+")
        main.add_argument("--eval-prompt-data", nargs="+")
        args, _ = main.parse_known_args()
        if args.hf_checkpoint:
            open(os.path.join(args.hf_checkpoint, "config.json")).close()
        assert os.path.exists(args.ref_load)
        assert not (args.new_loss and args.eps_clip_c), "the new loss has no dual clip"
        return args
"""


@pytest.fixture
def install():
    def make(without=()):
        names = [name for name in V0_3_1.table().names if name not in without and not name.startswith("sglang-")]
        write("slime/slime/utils/arguments.py", ARGUMENTS.format(names=names))
        write("slime/setup.py", 'setup(name="slime", version="0.4.0")')
        megatron = write("Megatron-LM/megatron/training/__init__.py", "").parents[2]
        write_site(f"""
            backends:
              slime: {{python: {sys.executable}, checkout: {write("slime/train.py", "").parent}}}
            values: {{megatron_checkout: {megatron}}}
        """)

    return make


@pytest.fixture
def inspector(monkeypatch):
    monkeypatch.syspath_prepend(SHARED_ADAPTER_FOLDER)
    return importlib.import_module("rlrun.backends.slime.adapter.rlrun_slime_inspector")


def test_the_inspector_knows_the_recorded_version(inspector):
    assert V0_3_1.name == inspector.RECORDED_VERSION


def test_after_the_doctor_native_keys_are_judged_by_the_installed_flags(install, rlrun):
    install(without=["balance-data"])
    newer = ("native.slime.new-loss=true", "native.slime.new-ids=[1,2]", "native.slime.sglang-new-cache=0.5")
    refusals = findings(*SLIME, *newer, level="error")
    assert [found.code for found in refusals] == ["unknown-key"] * 3
    before = job(*SLIME).id

    assert "0.4.0" in rlrun("doctor", "slime").out
    assert job(*SLIME, *newer).id != job(*SLIME).id == before
    assert "your slime 0.4.0" in the_error(*SLIME, "native.slime.balance-data=true").message
    assert "native.slime.new-loss=true" in fixed("unknown-key", *SLIME, "native.slime.new-los=true").message
    assert "a whole number" in the_error(*SLIME, "native.slime.new-ids=[1,x]").message
    assert "one of flash, fused" in the_error(*SLIME, "native.slime.attention-backend=auto").message


def test_a_slime_that_would_drop_one_of_rlruns_own_flags_is_refused(install, rlrun):
    install(without=["eps-clip-c"])
    rlrun("doctor", "slime")
    assert not findings(*SLIME, level="error")
    refusal = the_error(*SLIME, "algorithm.dual_clip=3")
    assert (refusal.code, refusal.keys[0]) == ("unsupported", "algorithm.dual_clip")


def test_deep_gives_slimes_verdict_on_each_run_though_the_model_is_absent(install, train):
    install()
    given = (*SLIME, "backend.version=unverified", "native.slime.new-loss=true", "native.slime.no-such=true")
    runs = train("-m", *given, "algorithm.dual_clip=null,3", "--dry-run", "--deep", "--json").json["runs"]
    accepted, refused = ({found["code"]: found["message"] for found in run["findings"]} for run in runs)
    assert "deep-passed" in accepted
    assert "--no-such" in accepted["ignored-by-framework"]
    assert "the new loss has no dual clip" in refused["refused-by-framework"]


def test_deep_contacts_no_external_engine(inspector):
    with pytest.raises(NotImplementedError, match="external engines"):
        inspector.parse({"args": ["--rollout-external-engine-addrs", "HOST"]})
