from collections import Counter

import pytest

from rlrun import envs
from rlrun.envs.pick import WORDS
from rlrun.envs.rewards import exact_match


@pytest.mark.parametrize("name", envs.DATA_SETS)
def test_held_out_prompts_are_not_trained_on(name):
    data = envs.load(name, None)
    prompts = [problem.prompt for problem in data.train + data.held_out]
    assert len(set(prompts)) == len(prompts) > len(data.train) > len(data.held_out) >= 128


def test_pick_has_one_right_answer_in_no_favoured_place():
    places = Counter()
    for problem in envs.load("pick", None).train:
        category, _, listed = problem.prompt[-1].content.removeprefix("Which ").removesuffix("?").partition(": ")
        words = listed.split(", ")
        assert [word for word in words if word in WORDS[category]] == [problem.answer]
        places[words.index(problem.answer)] += 1
    assert all(0.29 < count / places.total() < 0.38 for count in places.values())


@pytest.mark.parametrize(
    ("response", "reward"), [("salad", 1), (" Salad.\n", 1), ("salad, truck", 0), ("salads", 0), ("", 0)]
)
def test_exact_match(response, reward):
    assert exact_match.score(response, "salad") == reward
