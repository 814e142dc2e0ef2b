"""The `memory` warning: when it comes, and that what it proposes works."""

import random
import shlex

import pytest

from rlrun.config.catalog import Catalog
from rlrun.plan.checks import memory
from tests.helpers import HEADLINE, findings, fixed, plan

SHORT_OF_ONE_ENGINE_GPU = {"qwen2_5_32b", "qwen3_27b", "qwen3_30b_a3b", "qwen3_32b", "llama3_1_70b"}
"""At 2 bytes a weight these exceed the half of 80 GiB that verl gives an engine."""
MODELS = [name for name in Catalog().options("model") if name.startswith(("qwen", "llama"))]


def test_the_headline_is_refused_on_one_small_gpu():
    assert plan("model=nemotron5_56b", "env=dapo", "hardware=1x1l40s").is_refused(launching=False)


def test_the_headline_needs_its_offload():
    found = fixed("memory", *HEADLINE, "optim.offload=false")
    assert (found.level, list(found.fix)) == ("warning", ["optim.offload=true"])
    assert "optimiser 39.3" in found.message


@pytest.mark.parametrize("experiment", ["coding_agent", "gridsim", "nemotron_dapo", "travelplanner"])
def test_no_reference_experiment_is_warned_of(experiment):
    planned = plan(f"experiment={experiment}")
    assert planned.runs[0].memory
    assert "memory" not in [finding.code for finding in planned.all_findings()]


def test_a_pass_that_fits_unless_all_its_samples_are_longest_is_only_noted():
    assert fixed("memory-tight", "experiment=gridsim").level == "note"
    assert fixed("memory", "experiment=gridsim", "optim.micro_batch_size=16").level == "warning"


@pytest.mark.parametrize("model", MODELS)
def test_a_preset_fits_its_hardware_or_needs_only_a_wider_engine(model):
    if model in SHORT_OF_ONE_ENGINE_GPU:
        (override,) = list(fixed("memory", f"model={model}").fix)
        assert override.startswith("rollout.engine_gpus=")
    else:
        assert plan(f"model={model}").runs[0].memory.fits


def test_a_proposal_brings_what_the_backend_wants_with_it():
    fix = list(fixed("memory", "model=nemotron5_56b", "hardware=8x8h100").fix)
    assert {"model.recompute=true", "~native.megatron.cuda-graph-impl"} <= set(fix)


def test_more_hardware_comes_before_another_experiment():
    found = fixed("memory", "model=qwen3_8b", "hardware=1x1l40s")
    assert any(word.startswith("hardware.") for word in found.fix)
    assert "model.lora.rank=32" not in found.fix
    assert ", or model.lora.rank=32" in found.message


def test_lora_is_not_proposed_beside_settings_that_fit_without_it():
    (found,) = findings("model=llama3_1_70b", "backend=skyrl", "hardware=1x1h100", "env=gsm8k", code="memory")
    assert "hardware.gpus_per_node=2" in found.message
    assert "model.lora.rank" not in found.message


@pytest.mark.heavy
def test_every_proposal_fits_is_accepted_and_has_nothing_to_spare(samples):
    rng, tried = random.Random(0), 0
    for _ in range(samples(15, 120)):
        run = [
            f"model={rng.choice(MODELS)}",
            f"backend={rng.choice(['verl', 'skyrl', 'megatron', 'slime'])}",
            f"hardware={rng.choice(['1x1l40s', '1x1h100', '1x8h100', '2x8h100'])}",
            f"env={rng.choice(['gsm8k', 'dapo'])}",
        ]
        planned = plan(*run)
        if planned.runs[0].memory.fits or planned.is_refused(launching=False):
            continue
        (message,) = [one.message for one in planned.all_findings() if one.code in ("memory", "memory-tight")]
        assert " Use " in message, run
        for proposal in message.partition(" Use ")[2].removesuffix(".").split(", or "):
            words, tried = shlex.split(proposal), tried + 1
            after = plan(*run, *words)
            assert after.runs[0].memory.fits, (run, words)
            assert not after.is_refused(launching=False), (run, words)
            less = plan(*run, *words[1:])
            assert less.is_refused(launching=False) or not less.runs[0].memory.fits, (run, words)
    assert tried >= 8


def test_it_says_so_when_nothing_fits():
    (found,) = findings(
        "model=qwen3_8b", "backend=embedded", "hardware=1x1h100", "hardware.gpu_memory_gib=4", code="memory"
    )
    assert "No nearby settings fit" in found.message


def test_a_sweep_searches_once_for_points_alike_and_not_without_end(monkeypatch):
    searches = []
    monkeypatch.setattr(memory, "nearest_fits", lambda run, **_: searches.append(run) or [])
    plan(*HEADLINE, "optim.offload=false", "run.seed=range(1,20)", multirun=True)
    assert len(searches) == 1
    runs = plan(*HEADLINE, "optim.offload=false", "rollout.max_total_tokens=range(8000,8040)", multirun=True).runs
    assert len(searches) == 1 + memory.MOST_SEARCHES
    assert all("memory" in [finding.code for finding in run.findings] for run in runs)


def test_too_little_host_memory():
    assert "629 GiB" in fixed("host-memory", *HEADLINE, "launcher.memory=256G").message
    assert not findings(*HEADLINE, "launcher.memory=1T", code="host-memory")
