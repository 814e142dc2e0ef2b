import math
import random

import pytest

from rlrun.runtime.pace import Pace, Saving
from rlrun.store.launch_spec import launch_spec_of
from tests.helpers import HEADLINE, job

MINUTE = 60


def paced(*minutes, from_step=0):
    """Its steps were reported at these times."""
    pace = Pace(0, from_step, from_step)
    for step, minute in enumerate(minutes, from_step + 1):
        pace.observe(minute * MINUTE, step, from_step)
    return pace


def test_the_notice_covers_the_longest_step_and_the_longest_save():
    pace = paced(10, 30, 70, 90)
    pace.observe(98 * MINUTE, 4, 4)
    assert pace.notice(100 * MINUTE) == 1.25 * (40 + 8) * MINUTE


def test_a_first_step_counts_for_as_long_as_it_has_taken_and_a_slow_start_does_not():
    assert [paced(100).notice(now * MINUTE) for now in (100, 120)] == [0, 25 * MINUTE]
    assert paced().notice(100 * MINUTE) == 0


def test_an_earlier_attempts_unsaved_steps_are_not_timed():
    pace = Pace(0, 2, 9)
    for now, reported in [(1, 9), (2, 2), (10, 3), (15, 4)]:
        pace.observe(now, reported, 2)
    assert (pace.step, pace.start_up, pace.step_seconds) == (4, 10, 5)


def test_a_checkpoint_is_given_up_only_on_the_most_hopeful_count():
    assert paced(10).soonest(20) == -math.inf
    assert paced(10, 30).soonest(20) == (30 + 18 * 10) * MINUTE
    assert paced(10, 30, 45, 70).soonest(20) == (70 + 16 * 15) * MINUTE


def test_the_interval_is_the_largest_divisor_that_fits_twice(samples):
    rng = random.Random(0)
    for _ in range(samples(200, 5000)):
        start, step, limit, every = rng.randint(1, 30), rng.randint(1, 60), rng.randint(60, 600), rng.randint(2, 100)
        fitting = [n for n in range(1, every) if every % n == 0 and start + 2 * n * step <= limit]
        chosen = paced(start, start + step).interval_for(limit * MINUTE, every, is_spent=False)
        assert chosen == max(fitting, default=1)


def test_a_trainer_that_hung_saves_no_later_than_it_got():
    assert paced(1, 2, 3).interval_for(240 * MINUTE, 20, is_spent=True) == 2


@pytest.mark.parametrize(
    ("saving", "steps", "due"),
    [(Saving(20), 100, 40), (Saving(20, 9), 100, 27), (Saving(20), 30, 30), (Saving(), 30, 30), (Saving(), 0, None)],
)
def test_the_next_save(saving, steps, due):
    assert saving.next_after(20, steps) == due


@pytest.mark.parametrize(
    "overrides",
    [
        *(("model=qwen3_8b", "hardware=1x8h100", f"backend={name}") for name in ("verl", "skyrl", "slime")),
        (*HEADLINE, "algorithm.minibatches=4", "run.keep_every=40"),
    ],
)
def test_a_shortened_interval_gives_the_command_that_would_have_been_planned(overrides):
    given, wanted = (job(*overrides, "run.steps=100", f"run.save_every={every}") for every in (20, 5))
    spec = launch_spec_of(given)
    assert spec.saving.command_with(given.command.argv, 5 * spec.marker.units_per_step) == wanted.command.argv
