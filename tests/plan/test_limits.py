from pathlib import Path

from rlrun.runtime.state import State, write_state
from rlrun.store.freeze import freeze
from tests.helpers import HEADLINE, TINY, findings, plan, write, write_site

THREE_RUNS_OF_8_GPUS = ("model=qwen3_8b", "hardware=1x8h100", "run.steps=10", "sweep.seeds=3")
TIMED = (*THREE_RUNS_OF_8_GPUS, "launcher.time=2h30m")


def over(*overrides, **options):
    return [(found.level, found.message) for found in findings(*overrides, code="over-gpu-hours", **options)]


def test_over_the_limit_takes_a_yes():
    assert not over(*TIMED)
    write_site("limits: {gpu_hours: 60}")
    assert not over(*TIMED)
    write_site("limits: {gpu_hours: 59.5}")
    ((level, message),) = over(*TIMED)
    assert level == "needs"
    assert (
        "3 runs of 8 GPUs for 02:30:00 would ask for 60 GPU-hours in 3 allocations, over the limit of 59.5" in message
    )
    assert [level for level, _ in over(*TIMED, yes=True)] == ["note"]


def test_each_run_counts_with_its_own_gpus_and_time():
    write_site("limits: {gpu_hours: 1}")
    ((_, message),) = over("model=qwen3_8b", "hardware=1x8h100,2x8h100", "launcher.time=30", multirun=True)
    assert f"ask for {(8 + 16) * 30 // 60} GPU-hours" in message


def test_a_run_that_exits_and_is_requeued_counts_each_allocation():
    write_site("limits: {gpu_hours: 1000}")
    ((_, message),) = over(*HEADLINE, "launcher.time=4h", "run.steps=320", "run.exit_every=16")
    assert f"{20 * 16 * 4:,} GPU-hours in 20 allocations" in message


def test_only_what_is_left_to_train_counts():
    write_site("limits: {gpu_hours: 40}")
    finished = plan(*TIMED).runs[0].job
    freeze(finished, fresh=False)
    assert over(*TIMED)
    marker = finished.command.marker
    write(finished.directory / marker.file, str(10 * marker.units_per_step - marker.offset))
    write_state(finished.directory, State("done", 1))
    assert not over(*TIMED)
    assert over(*TIMED, fresh=True)
    assert over(*TIMED, "run.steps=11")


def test_without_a_time_the_plan_says_that_it_cannot_count():
    write_site("limits: {gpu_hours: 60}")
    (found,) = findings(*THREE_RUNS_OF_8_GPUS, code="gpu-hours-unknown")
    assert (found.level, f"{60 / 24} hours each" in found.message) == ("warning", True)
    assert not findings(*TINY, "sweep.seeds=3", code="gpu-hours-unknown")


def test_the_command_refuses_until_it_has_the_yes(train):
    write_site("limits: {gpu_hours: 59}")
    refused = train(*TIMED, "model.path=/weights")
    assert (refused.status, "Add --yes" in refused.err, Path("outputs").exists()) == (2, True, False)
    allowed = train(*TIMED, "--yes", "--dry-run").out
    assert "3 of 3 runs, asking for 60 GPU-hours" in allowed
    assert "--yes allows it" in allowed
