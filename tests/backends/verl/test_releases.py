"""Each release of verl, from its wheel: its table is true, and its own config takes what rlrun accepts there."""

import itertools
import random
import sys
from pathlib import Path

import pytest

from rlrun.backends.verl.backend import BACKEND
from rlrun.config.catalog import Catalog
from rlrun.config.overrides import format_value
from tests.backends.verl.meaning import assert_as_intended
from tests.backends.verl.runs import ACTOR, QWEN, parsed
from tests.helpers import fixed, job, plan, require_rig, the_error, typed, write
from tests.rigs import key_tables
from tests.rigs.verl_config import composed_quickly, folder_of, resolved, variables

pytestmark = pytest.mark.heavy

RECORDED, UNRECORDED = [version.name for version in BACKEND.versions], "0.7.0"
NATIVE = ("backend=verl", "env=native", "env.train_data=/data/train.parquet", "env.eval_data=/data/test.parquet")
OLDER_TRANSFORMERS = """
    import transformers
    type(transformers).AutoModelForVision2Seq = None  # Releases before 0.7.1 import this name, and do not use it here.
"""
EXTRAS = [
    [],
    ["optim.warmup_steps=7", "optim.weight_decay=0.1", "optim.grad_clip=0.5", "run.seed=3"],
    ["algorithm.kl_beta=0.02", "optim.micro_batch_size=2", "optim.adam_beta2=0.95", "optim.schedule=cosine"],
    ["rollout.eval_temperature=0.6", "rollout.eval_samples=4", "model.parallel.context=2", "algorithm.dual_clip=5"],
]


@pytest.fixture(autouse=True)
def rig():
    require_rig(folder_of(UNRECORDED).with_name(".installed").is_file(), "verl is not installed: run `make rigs`")


def choosing(version):
    return typed("backend.checkout", str(folder_of(version))) if version == UNRECORDED else f"backend.version={version}"


def accepted_presets(version, count):
    """Plan the presets in a seeded order. The first ones cover every algorithm."""
    catalog, rng = Catalog(), random.Random(version)
    every = list(itertools.product(catalog.options("model"), catalog.options("algorithm"), ("native", "gsm8k", "dapo")))
    rng.shuffle(every)
    first = [("qwen3_8b", algorithm, "native") for algorithm in catalog.options("algorithm")]
    jobs = []
    for model, algorithm, env in (*first, *every):
        overrides = [*NATIVE, choosing(version), f"model={model}", f"algorithm={algorithm}", "hardware=4x8h100"]
        overrides = overrides if env == "native" else [overrides[0], f"env={env}", *overrides[len(NATIVE) :]]
        for extra in ([], rng.choice(EXTRAS[1:])):
            planned = plan(*overrides, *extra)
            if not planned.is_refused(launching=False):
                jobs.append(planned.runs[0].job)
        if count and len(jobs) >= count and (model, algorithm, env) not in first:
            break
    return jobs


@pytest.mark.parametrize("version", RECORDED)
def test_a_recorded_table_is_what_its_wheel_gives(version):
    tables = key_tables.tables_of("verl", folder_of(version))
    assert {file: file.read_text() for file in next(iter(tables)).parent.glob(f"{version}-*")} == tables


@pytest.mark.usefixtures("presets_are_read_once")
@pytest.mark.parametrize("version", [*RECORDED, UNRECORDED])
def test_a_releases_config_takes_the_presets_and_means_what_the_run_says(version, samples):
    jobs = accepted_presets(version, samples(20, None))
    assert {"group_mean", "batch_mean", "critic"} <= {one.run.algorithm.baseline for one in jobs}
    for planned in jobs:
        assert planned.run.backend.version == version
        assert_as_intended(planned, resolved(composed_quickly(version, planned.command.args)))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.5.0", "0.6.1", UNRECORDED, "0.7.1", "0.8.0"])
def test_a_releases_own_checks_and_dataclasses_take_the_algorithms(version):
    install = [typed("backend.python", sys.executable)]
    write("shim/sitecustomize.py", OLDER_TRANSFORMERS)
    found = variables(version)
    found["PYTHONPATH"] += f":{Path('shim').absolute()}"
    install += [f"backend.variables.{name}={format_value(value)}" for name, value in found.items()]
    sweep = ("algorithm=grpo,dr_grpo,rloo,reinforce_pp,ppo", "optim.adam_beta2=0.95", "optim.micro_batch_size=null,2")
    runs = plan(*QWEN, *NATIVE, *install, *sweep, multirun=True, deep=True).runs
    verdicts = [found for run in runs for found in run.findings if "deep" in found.code or "by-framework" in found.code]
    assert {found.code for found in verdicts} == {"deep-passed"}, verdicts
    assert len(verdicts) >= 8


@pytest.mark.parametrize(
    ("version", "override", "reason"),
    [
        ("0.3.0", "algorithm.clamp_eps_upper=0.28", f"it has no {ACTOR}.clip_ratio_high, and acts as if that were 0.2"),
        ("0.2.0", "algorithm.baseline=leave_one_out", "its algorithm.adv_estimator has no rloo"),
        ("0.3.0", "optim.schedule=cosine", "optim.warmup_style has no cosine"),
        ("0.5.0", "algorithm.policy_loss=gspo", "loss_mode has no gspo"),
        ("0.5.0", "algorithm.tis_cap=2", "It has no algorithm.rollout_correction.rollout_is"),
        ("0.8.0", "algorithm.dynamic_sampling=true", "It has no algorithm.filter_groups.enable"),
    ],
)
def test_what_a_release_cannot_do_is_refused_with_the_reason(version, override, reason):
    rloo = ["algorithm.normalize_by_std=false"] if "leave_one_out" in override else []
    overrides = (*QWEN, *NATIVE, choosing(version), *rloo, override)
    assert reason in the_error(*overrides).message
    if not rloo:  # That fix leaves the advantages without their std, which it cannot do either.
        fixed("unsupported", *overrides)


def test_before_its_switch_the_kl_in_the_reward_is_turned_off_by_its_coefficient():
    assert parsed(job(*QWEN, *NATIVE, "backend.version=0.3.0").command.args)["algorithm.kl_ctrl.kl_coef"] == 0
    both = the_error(*QWEN, *NATIVE, "backend.version=0.3.0", "algorithm.kl_beta=0.1", "algorithm.kl_reward_beta=0.1")
    assert (both.code, both.keys[0]) == ("unsupported", "algorithm.kl_reward_beta")
