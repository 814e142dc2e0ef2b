"""What a failed call is worth, and when failures stop a run."""

import json
import math
import random
from pathlib import Path

import pytest

from rlrun.runtime import reward
from rlrun.runtime.reward import Failure, Result, RewardFailingError
from rlrun.runtime.reward_failures import why_stop
from tests.runtime.test_reward import PROBLEM, grader  # noqa: F401

DISTANCE = "def score(response, answer): return -abs(float(response) - float(answer))"
JUDGE = """
    import os
    def score(response, answer):
        with open("calls", "a") as calls:
            calls.write(".")
        assert os.path.getsize("calls") > int(response)
        return 1
"""


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(reward, "RETRY_PAUSES", (0, 0, 0))


def scores(results):
    return [result.score for result in results]


def test_a_failure_is_no_better_than_the_worst_score(grader):  # noqa: F811
    assert scores(grader(DISTANCE).score_all(["crash", "40", "35", "42"], [PROBLEM] * 4)) == [-7, -2, -7, 0]


def test_among_positive_scores_it_is_0_and_a_typed_value_is_kept(grader):  # noqa: F811
    source, calls = "def score(response, answer): return float(response)", (["x", "2", "3"], [PROBLEM] * 3)
    assert scores(grader(source).score_all(*calls)) == [0, 2, 3]
    assert scores(grader(source, failed_reward=5).score_all(*calls)) == [5, 2, 3]


def test_it_never_ranks_above_a_graded_sample_whatever_the_penalties(grader, samples):  # noqa: F811
    rng, one = random.Random(0), grader(DISTANCE, max_failure_rate=1)
    for _ in range(samples(200, 5000)):
        graded = [Result(score := rng.uniform(-5, 5), score - rng.random()) for _ in range(rng.randint(1, 5))]
        failed = [Result(0, 0, failure=Failure("raised", "", "", "", rng.random())) for _ in range(rng.randint(1, 5))]
        settled = one.settle([*graded, *failed])
        assert settled[: len(graded)] == graded
        for result in settled[len(graded) :]:
            assert result.score <= min(scores(graded))
            assert result.reward <= min(other.reward for other in graded)


def test_with_nothing_graded_there_is_no_score(grader):  # noqa: F811
    (result,) = grader(DISTANCE, max_failure_rate=1).score_all(["crash"], [PROBLEM])
    assert (math.isnan(result.score), result.reward) == (True, 0)


def test_a_short_outage_costs_nothing(grader):  # noqa: F811
    assert scores(grader(JUDGE).score_all(["28"] * 20, [PROBLEM] * 20)) == [1] * 20
    assert why_stop(Path()) is None


def test_a_long_one_stops_the_run_after_few_more_calls(grader):  # noqa: F811
    with pytest.raises(RewardFailingError, match="failed on 100 of 100 samples"):
        grader(JUDGE).score_all(["9999"] * 100, [PROBLEM] * 100)
    assert (Path("env/code/calls").stat().st_size, "max_failure_rate=0.5" in why_stop(Path())) == (100 + 3 * 8, True)


def test_a_step_that_never_fills_is_stopped_too(grader):  # noqa: F811
    """Dynamic sampling drops the groups that all fail."""
    one = grader(DISTANCE, largest_batch=4)
    assert all(one.score("crash", PROBLEM).failure for _ in range(4))
    with pytest.raises(RewardFailingError):
        one.score("crash", PROBLEM)


def test_a_thought_that_the_template_opened_is_shown_as_open(grader):  # noqa: F811
    one = grader("def score(response, answer): return response == '<think>4'", response_prefix="<think>")
    assert one.score("4", json.dumps(["4", {}, ""])).score == 1
