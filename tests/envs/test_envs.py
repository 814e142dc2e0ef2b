from collections import Counter
from itertools import permutations

import pytest

from rlrun import envs
from rlrun.envs.builtin import WORDS
from rlrun.envs.rewards import countdown, exact_match


@pytest.mark.parametrize("name", sorted(envs.DATA_SETS.keys() - {"seeds"}))
def test_held_out_prompts_are_not_trained_on(name):
    data = envs.load(name, None)
    prompts = [problem.prompt for problem in data.train + data.held_out]
    assert len(set(prompts)) == len(prompts) > len(data.train) > len(data.held_out) >= 128


def test_held_out_seeds_are_not_trained_on():
    data = envs.load("seeds", None)
    assert [problem.row["seed"] for problem in data.held_out + data.train] == list(range(112 + 4096))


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


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        (r"First 3, so \boxed{0.5}.", r"\frac{1}{2}", 1),
        (r"\boxed{1000}", "She has 5 x 200.\n#### 1,000", 1),
        (r"\boxed{200}", "She has 5 x 200.\n#### 1,000", 0),
        (r"\boxed{\sqrt{8}}", r"From 3 we get $\boxed{2\sqrt{2}}$, by rule 7.", 1),
        (r"<think>\boxed{4}</think> I give up.", "4", 0),
        (r"<think>\boxed{3}</think> \boxed{4}", "4", 1),
        (r"<think>It may be \boxed{4}, but", "4", 0),
        (r"<think>No idea.</think> <think>It may be \boxed{4}, but", "4", 0),
        (r"\boxed{4} <think>Or is it \boxed{3}", "4", 1),
        (r"\boxed{-2}", ["2", "-2"], 1),
        ("", "4", 0),
    ],
)
def test_math(response, answer, reward):
    from rlrun.envs.rewards import same_maths

    assert same_maths.score(response, answer) == reward


@pytest.mark.parametrize(
    ("inside", "reward"),
    [
        ("8 / (3 - 8 / 3)", 1),  # Floating point makes this 23.99999999999999.
        ("8/(3-8/3) = 24", 1),
        ("8 * 3", 0),
        ("8 * 3 + 8 - 3", 0),
        ("8 * 8 / (3 - 3)", 0),
        ("8 ** 8 ** 3 ** 3", 0),
        ("8 8 3 3", 0),
    ],
)
def test_countdown(inside, reward):
    assert countdown.score(f"<answer>1</answer> no: <answer>{inside}</answer>", "24", {"nums": [3, 3, 8, 8]}) == reward


def test_countdown_problems_can_be_solved():
    def sums(parts):
        if len(parts) == 1:
            yield parts[0]
        for first, second, *rest in permutations(parts) if len(parts) > 1 else ():
            for sign in "+-*/":
                yield from sums([f"({first} {sign} {second})", *rest])

    for problem in envs.load("countdown", None).held_out[:10]:
        tries = sums(problem.row["nums"])
        assert any(countdown.score(f"<answer>{one}</answer>", problem.answer, problem.row) for one in tries)
