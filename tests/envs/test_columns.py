"""The layouts in which public data comes: each gives its whole prompt, or a refusal whose fix works."""

import json
from pathlib import Path

import pytest

from tests.helpers import findings, job, the_error, typed, write
from tests.training.task import write_model

ENV = ("model=tiny", "env.train_data=rows.jsonl", "env.eval_data=pick", "algorithm.prompts_per_step=1")
GRADED = (*ENV, "env.reward=exact_match")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def save(*rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(*overrides):
    examples = job(*overrides).facts.env.data.examples()
    return [(one.messages, json.loads(one.problem)[0]) for _, one in examples if one.split == "train"]


FRENCH = {"role": "system", "content": "In French."}
LAYOUTS = {
    "a system column": ({"system": "In French.", "prompt": "1+1?", "answer": 2}, [FRENCH, user("1+1?")]),
    "an empty one": ({"system": "", "prompt": "1+1?", "answer": 2}, [user("1+1?")]),
    "alpaca": ({"instruction": "Add.", "input": "1 and 1", "output": "2"}, [user("Add.\n\n1 and 1")]),
    "alpaca without input": ({"instruction": "1+1?", "input": "", "output": "2"}, [user("1+1?")]),
    "open r1": (
        {"problem": "1+1?", "solution": "long", "answer": "2", "messages": [user("1+1?"), assistant("x")]},
        [user("1+1?")],
    ),
    "a chat that says more": (
        {"problem": "1+1?", "answer": 2, "messages": [FRENCH, user("1+1?")]},
        [FRENCH, user("1+1?")],
    ),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "1+1?"}, {"from": "gpt", "value": "2"}]},
        [user("1+1?")],
    ),
    "supervised": ({"messages": [user("1+1?"), assistant("2")]}, [user("1+1?")]),
    "supervised with an answer": ({"messages": [user("1+1?"), assistant("So 2.")], "answer": 2}, [user("1+1?")]),
    "a named turn": ({"messages": [user("1+1?") | {"name": "a"}], "answer": 2}, [user("1+1?")]),
    "choices in the question": ({"question": "2 or 3?", "choices": [2, 3], "answer": "2"}, [user("2 or 3?")]),
    "no images": ({"prompt": "1+1?", "images": [], "answer": 2}, [user("1+1?")]),
}


@pytest.mark.parametrize(("row", "chat"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_gives_its_whole_prompt(row, chat):
    save(row)
    assert read(*GRADED) == [(chat, "2")]


UNUSED = {
    "context": ({"context": "Ann has 2.", "answer": 2}, "Ann has 2.\n\nWhich?"),
    "numbered choices": ({"choices": ["x", "y"], "answer": 1}, "Which?\n\n0. x\n1. y"),
    "lettered choices": ({"options": ["x", "y"], "answer": "B"}, "Which?\n\nA. x\nB. y"),
    "arc": ({"choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answer": "2"}, "Which?\n\n1. x\n2. y"),
    "a column each": ({"A": "h", "B": "x", "C": "y", "D": "z", "answer": "B"}, "Which?\n\nA. h\nB. x\nC. y\nD. z"),
}


@pytest.mark.parametrize(("row", "prompt"), UNUSED.values(), ids=UNUSED)
def test_a_part_of_the_prompt_is_refused_until_it_is_used_or_declared(row, prompt):
    save({"question": "Which?", **row})
    refusal = the_error(*GRADED)
    assert refusal.code == "unused-column"
    assert [chat for chat, _ in read(*GRADED, "env.eval_data=rows.jsonl", *refusal.fix)] == [[user(prompt)]]
    declared = f"env.reward_columns=[{','.join(sorted(name.lower() for name in row.keys() - {'answer'}))}]"
    assert declared in refusal.message
    assert [chat for chat, _ in read(*GRADED, declared)] == [[user("Which?")]]


def test_it_is_found_in_any_row():
    save({"prompt": "a", "answer": 1, "context": ""}, {"prompt": "b", "answer": 1, "context": "c"})
    assert "rows.jsonl, line 2, has context" in the_error(*GRADED).message
    save({"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 1, "images": [{"path": "b.png"}]})
    assert "line 2, has images" in the_error(*GRADED).message
    assert the_error(*GRADED).fix == ()


def test_choices_that_count_from_one_are_refused():
    save(*({"question": "Which?", "choices": ["x", "y"], "answer": answer} for answer in (1, 2)))
    assert "line 2, has the answer 2" in the_error(*GRADED, typed("env.prompt_template", "{prompt} {choices}")).message


def test_a_template_never_gives_the_answer_away_and_leaves_other_braces():
    save({"premise": "{hypothesis}", "hypothesis": "h", "n": [1, 2], "answer": "yes"})
    template = r"{Premise} {hypothesis} {n} \boxed{n} \boxed{} {answer}"
    overrides = (*GRADED, "env.eval_data=rows.jsonl", typed("env.prompt_template", template))
    assert read(*overrides) == [([user(r"{hypothesis} h [1, 2] \boxed{n} \boxed{} {answer}")], "yes")]
    assert all("{answer} stays" in one.message for one in findings(*overrides, code="not-filled-in"))
    assert (
        "Did you mean premise?"
        in the_error(*GRADED, typed("env.prompt_template", "{premis} {prompt}"), "env.prompt_column=hypothesis").message
    )


def test_rows_that_differ_only_in_a_joined_column_are_split_apart():
    save(*({"question": "How many?", "context": f"Ann has {at}.", "answer": at} for at in range(30)))
    joined = typed("env.prompt_template", "{context} {prompt}")
    assert job(*GRADED, "env.eval_data=null", joined).facts.env.data.eval_rows == 3


@pytest.mark.parametrize(
    ("parameters", "needs_answer"),
    [
        *[(one, False) for one in ("response, prompt", "completion", "response, row, *, scale=2")],
        *[(one, True) for one in ("response, answer", "a, b", "*args", "solution_str, ground_truth=None")],
    ],
)
def test_rows_need_an_answer_only_if_the_reward_takes_one(parameters, needs_answer):
    save({"prompt": "A poem, please."})
    write("judge.py", f"def score({parameters}):\n    return 1")
    found = findings(*ENV, "env.reward=judge.py", level="error")
    assert ["has no column answer" in one.message for one in found] == [True] * needs_answer


@pytest.mark.heavy
def test_a_prompt_is_templated_once():
    save({"prompt": "<|im_start|>user\n1+1?<|im_end|>\n<|im_start|>assistant\n", "answer": 2})
    assert the_error(*GRADED).code == "templated-twice"
    write_model()
    base = (*GRADED, "model=hf", "model.path=weights")
    assert the_error(*base).code == "templated-twice"
    Path("weights/chat_template.jinja").unlink()
    assert not findings(*base, level="error")
    save({"prompt": "What is <|im_start|> for?", "answer": 2})
    assert not findings(*GRADED, level="error")


def test_a_spreadsheets_total_is_pointed_out():
    write("rows.csv", "prompt,answer\n1+1?,2\n1+2?,3\nTotal,5\n")
    (found,) = findings(*GRADED, "env.train_data=rows.csv", code="total-row")
    assert "rows.csv, line 4" in found.message


def test_a_template_cannot_lose_the_question_or_paste_the_solution():
    save({"question": "Which?", "context": "c", "solution": "So 2.", "answer": 2})
    own = (*GRADED, "env.eval_data=rows.jsonl")
    assert "has question beside" in findings(*own, typed("env.prompt_template", "{context}"), level="error")[0].message
    overrides = (*own, typed("env.prompt_template", r"{context}\n{question} {solution}"))
    assert read(*overrides) == [([user(r"c\nWhich? {solution}")], "2")]
    assert any("two characters" in one.message for one in findings(*overrides, code="not-filled-in"))


def test_choices_are_shown_alike_in_every_format_and_shard():
    rows = [{"prompt": "Which?", "choices": ["1", "x"], "answer": answer} for answer in ("x", "1")]
    save(*rows)
    for at, row in enumerate(rows):
        write(f"shards/{at}.jsonl", json.dumps(row))
    write("rows.csv", """prompt,choices,answer\nWhich?,"['1', 'x']",x\nWhich?,"['1', 'x']",1""")
    own = (*GRADED, typed("env.prompt_template", "{prompt} {choices}"))
    assert len({job(*own, f"env.train_data={source}").id for source in ("rows.jsonl", "./shards", "rows.csv")}) == 1
    write("rows.csv", "prompt,choices,answer\nWhich?,['1' 'x'],x")
    assert "Write them as JSON" in the_error(*own, "env.train_data=rows.csv").message


def test_a_system_turn_hides_no_overlap():
    save({"system": "In French.", "prompt": "1+1?", "answer": 2})
    write("held_out.csv", "prompt,answer\n1+1?,2")
    assert findings(*GRADED, "env.eval_data=held_out.csv", code="held-out-is-trained-on")
