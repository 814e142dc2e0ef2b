"""The built-in reward `math`. The cases are model-written and model-labelled."""

import json
import random
from fractions import Fraction
from pathlib import Path

import pytest
from math_verify.errors import TimeoutException

from rlrun.envs.rewards import same_maths
from rlrun.store.freeze import freeze
from tests.helpers import job, write
from tests.rigs.chat_model import CHATML, save_tokenizer

CASES = [json.loads(line) for line in Path(__file__).with_name("math.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=[case["kind"] for case in CASES])
def test_the_cases(case):
    assert same_maths.score(case["response"], case["answer"]) == case["right"]


def test_a_number_is_right_in_any_form_and_size_and_its_neighbour_is_wrong(samples):
    rng = random.Random(0)
    marks = [r"So $\boxed{%s}$.", "The answer is $%s$.", "<answer>%s</answer>", "**Final answer:** %s", "%s"]
    for _ in range(samples(15, 300)):
        digits, power = rng.randint(11, 98), rng.randint(-25, 12)

        def forms(digits, power=power):
            value = digits * Fraction(10) ** power
            return [rf"{digits} \times 10^{{{power}}}", rf"\frac{{{value.numerator}}}{{{value.denominator}}}"]

        answer, mark = rng.choice([*forms(digits), f"{digits}e{power}"]), rng.choice(marks)
        scores = [same_maths.score(mark % rng.choice(forms(one)), answer) for one in (digits, digits + 1)]
        assert scores == [1, 0], (answer, mark)


def test_no_text_makes_it_fail(samples):
    rng = random.Random(0)
    pieces = [
        *"{}$\\%.,:^ \n1x",
        r"\boxed",
        r"\boxed{",
        r"\frac",
        r"\text{",
        "answer is",
        "<answer>",
        "</answer>",
        "or",
    ]
    for _ in range(samples(100, 3000)):
        assert same_maths.score("".join(rng.choices(pieces, k=rng.randint(0, 12))), "987") == 0


def test_a_time_out_is_a_failure_and_not_a_wrong_answer(monkeypatch):
    def give_up(*_, **__):
        raise TimeoutException("Operation timed out!")

    monkeypatch.setattr("math_verify.grader.sympy_expr_eq", give_up)
    with pytest.raises(TimeoutError):
        same_maths.score(r"\boxed{2^{9}}", "512")


@pytest.mark.parametrize(("ending", "prefix"), [("<think>\n", "<think>"), ("<think></think>", ""), ("", "")])
def test_it_is_told_of_a_thought_that_the_template_opens(tmp_path, ending, prefix):
    model = save_tokenizer(tmp_path / "model", CHATML + ending)
    write("rows.csv", "question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(20)))
    planned = job("model=hf", f"model.path={model}", "env.train_data=rows.csv", "env.reward=math")
    freeze(planned, fresh=False)
    assert json.loads((planned.directory / "env/reward.json").read_text())["response_prefix"] == prefix
    assert same_maths.score(prefix + r"It may be \boxed{4}, but", "4") == (not prefix)
    assert same_maths.score(prefix + r"It may be 5.</think> \boxed{4}", "4") == 1
