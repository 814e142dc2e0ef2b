"""`hardware=NxMGPU`."""

import random

import pytest

from rlrun.config.gpus import GPUS
from tests.helpers import HEADLINE, TINY, findings, fixed, plan, the_error, write


def hardware(*overrides):
    return plan(*TINY, *overrides).runs[0].job.run.hardware


def test_any_count_of_any_known_gpu_is_an_option():
    draw = random.Random(0)
    for kind, gpu in GPUS.items():
        nodes, each = draw.randint(1, 300), draw.randint(1, 16)
        found = hardware(f"hardware={nodes}x{each}{kind}")
        assert (found.name, found.gpus, found.nodes) == (f"{nodes}x{each}{kind}", nodes * each, nodes)
        assert (found.gpu, found.gpu_memory_gib) == (kind, gpu.memory_gib)
    assert (hardware("hardware=2x4gpu").gpus, hardware("hardware=2x4gpu").gpu_memory_gib) == (8, None)


def test_it_may_be_swept_extended_and_shadowed():
    write("conf/sweep/sizes.yaml", "grid: {hardware: [1x2a100, 1x4b200]}")
    assert [run.job.run.hardware.gpus for run in plan(*TINY, "sweep=sizes").runs] == [2, 4]
    write("conf/hardware/ours.yaml", "{defaults: [3x8h200], gpu_memory_gib: 100}")
    write("conf/hardware/5x8h100.yaml", "{nodes: 5, gpus_per_node: 7}")
    assert (hardware("hardware=ours").gpus, hardware("hardware=ours").gpu_memory_gib) == (24, 100)
    assert hardware("hardware=5x8h100").gpus == 35


def test_an_overlay_for_it_applies():
    write("conf/model_hardware/tiny_1x1h200.yaml", "# @package _global_\noptim: {micro_batch_tokens: 77}")
    assert plan(*TINY, "hardware=1x1h200").runs[0].job.run.optim.micro_batch_tokens == 77
    assert findings(*TINY, code="stray-overlay") == []


@pytest.mark.parametrize("typed", ["3x8h1000", "3x8H100"])
def test_a_misspelt_kind_keeps_its_count(typed):
    assert "Did you mean hardware=3x8h100?" in the_error(*TINY, f"hardware={typed}").message


def test_fp8_is_refused_on_a_gpu_without_it():
    assert "native.megatron.fp8-format" in fixed("no-fp8", *HEADLINE, "hardware=8x8a100").keys
    assert findings(*HEADLINE, "hardware=4x8b200", code="no-fp8") == []
