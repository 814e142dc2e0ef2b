"""What the plan says of the rows is what the trainer will get."""

import json

import pytest

from tests.helpers import findings, fixed, job, write
from tests.rigs.chat_model import CHATML_TOKENS, save_tokenizer

LIMIT = 50


@pytest.fixture
def data(tmp_path):
    """Rows of these many tokens, template included. A character of two bytes is two tokens."""
    model = save_tokenizer(tmp_path / "model")

    def rows(name, lengths):
        prompts = (f"{name[0]}{at:03d}é".ljust(length - CHATML_TOKENS - 1, "x") for at, length in enumerate(lengths))
        write(name, "".join(json.dumps({"prompt": prompt, "answer": "1"}) + "\n" for prompt in prompts))

    def overrides(train, held_out=(LIMIT,) * 10):
        rows("train.jsonl", train)
        rows("eval.jsonl", held_out)
        files = ("env.train_data=train.jsonl", "env.eval_data=eval.jsonl", "env.reward=exact_match")
        return ("model=hf", f"model.path={model}", *files, f"rollout.max_prompt_tokens={LIMIT}")

    return overrides


def test_prompts_at_the_limit_all_fit(data):
    assert not findings(*data([LIMIT] * 90), code="prompts-too-long")


def test_a_few_long_ones_are_counted_and_are_no_part_of_an_epoch(data, train):
    run = data([LIMIT] * 79 + [LIMIT + 1] * 11, [LIMIT] * 9 + [70])
    finding = fixed("prompts-too-long", *run)
    assert (finding.level, finding.message.endswith("Use rollout.max_prompt_tokens=70.")) == ("warning", True)
    assert "79 rows to train on, 9 to evaluate, 12 too long" in train(*run, "--dry-run").out
    assert job(*run, "run.epochs=2").facts.steps == 2 * (79 // 8)


@pytest.mark.parametrize(
    ("train", "held_out"), [([LIMIT] * 18 + [60] * 72, [LIMIT] * 10), ([LIMIT] * 90, [LIMIT] * 2 + [60] * 8)]
)
def test_most_of_either_set_is_refused(data, train, held_out):
    assert fixed("prompts-too-long", *data(train, held_out)).level == "error"


def test_held_out_rows_that_are_trained_on(data):
    run = data([LIMIT] * 90)
    assert not findings(*run, code="held-out-is-trained-on")
    with open("train.jsonl") as train, open("eval.jsonl", "a") as held_out:
        held_out.writelines(train.readlines()[:3])
    assert fixed("held-out-is-trained-on", *run).message.startswith("3 of the 13 held-out prompts")
