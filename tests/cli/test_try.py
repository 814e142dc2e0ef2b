import json
from pathlib import Path

import pytest
import transformers

from rlrun.plan.planner import Request, make_plan
from tests.helpers import TINY, write
from tests.rigs.chat_model import save_tokenizer

ROWS = [("2 + 2?", "4"), ("1 + 3?", "4"), ("3 + 4?", "7"), *((f"{at} + 0?", str(at)) for at in range(10, 40))]
OWN = (*TINY, "env.train_data=rows.jsonl", "env.reward=reward.py")


def reward(body):
    write("rows.jsonl", "".join(json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in ROWS))
    write("reward.py", f"def score(response, answer):\n    {body}")


def codes(result):
    return [(finding["level"], finding["code"]) for finding in result.json["findings"]]


def test_it_tries_the_right_answer_and_three_wrong_ones(rlrun):
    reward("return {'score': response == answer, 'letters': len(response)}")
    tried = rlrun("try", *OWN, "--json")
    assert (tried.status, tried.json["prompt"], tried.json["tokens"], tried.json["answer"]) == (0, "2 + 2?\n", 4, "4")
    trials = [(one["response"], one["score"], one["parts"]["letters"], one["failure"]) for one in tried.json["trials"]]
    assert (trials, codes(tried)) == (
        [("4", 1, 1, None), ("", 0, 0, None), ("2 + 2?", 0, 6, None), ("7", 0, 1, None)],
        [],
    )
    assert not Path("outputs").exists()


def test_it_grades_your_responses_to_any_row_and_keeps_them_text(rlrun):
    reward("return int(response) == int(answer)")
    asked = ("try", *OWN, "--row=2", "--response=7", "--response=\x1b[2J", "--response=4")
    tried = rlrun(*asked, "--json")
    assert ([one["score"] for one in tried.json["trials"]], codes(tried)) == (
        [1, None, 0],
        [("warning", "reward-fails")],
    )
    assert "raised ValueError at reward.py, line 2" in tried.json["trials"][1]["failure"]
    assert "\x1b" not in rlrun(*asked).out


@pytest.mark.parametrize(
    ("body", "part"),
    [
        ("return 0.5", "an empty reply (0.5), the prompt echoed (0.5), another row's answer (0.5)"),
        ("return response in answer", "right answer 1, and no less to an empty reply (1)."),
        ("return f'<a>{answer}</a>' in response", "only if it wants more than the bare answer"),
    ],
)
def test_a_reward_that_cannot_tell_them_apart_gets_a_warning_and_still_launches(rlrun, body, part):
    reward(body)
    (finding,) = rlrun("try", *OWN, "--json").json["findings"]
    assert (finding["level"], finding["code"], part in finding["message"]) == ("warning", "reward-cannot-tell", True)
    launched = make_plan(Request(overrides=OWN), use_network=True)
    assert finding in [one.to_json() for one in launched.all_findings()]
    assert not launched.is_refused(launching=True)


@pytest.mark.parametrize("env", ["copy", "pick", "countdown"])
def test_a_built_in_env_launches_with_no_warning(env):
    launched = make_plan(Request(overrides=("model=tiny", f"env={env}")), use_network=True)
    assert [finding.message for finding in launched.all_findings() if finding.code.startswith("reward")] == []


def test_the_prompt_is_what_the_trainer_encodes_and_needs_no_weights_or_gpus(rlrun):
    reward("return response == answer")
    save_tokenizer(Path("model"))
    far = ("model=hf", "model.path=model", "backend=verl", "hardware=2x8h100", "env.system_prompt=brief")
    tried = rlrun("try", *OWN[2:], *far, "rollout.max_prompt_tokens=3", "--json")
    chat = [{"role": "system", "content": "brief"}, {"role": "user", "content": "2 + 2?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert (tried.json["prompt"], tried.json["tokens"]) == (text, len(tokenizer.encode(text, add_special_tokens=False)))
    assert (tried.status, codes(tried)) == (0, [("warning", "prompts-too-long")])


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        ("--row=33", "has 33 rows, counted from 0"),
        ("env.train_data=missing.jsonl", "does not exist"),
        ("env.reward=reward.py:other", "other"),
        ("env.rewrd=x", "Did you mean env.reward?"),
        ("env.reward=null", "framework's own code"),
    ],
)
def test_what_cannot_be_tried_is_refused(rlrun, arguments, part):
    reward("return 1")
    refused = rlrun("try", *OWN, arguments)
    assert (refused.status, part in refused.out + refused.err) == (2, True), refused


def test_a_secret_is_masked_wherever_it_is(rlrun, monkeypatch):
    monkeypatch.setenv("JUDGE", "2 + 2")
    reward("return {'score': 1, '2 + 2': 1}")
    tried = rlrun("try", *OWN, "run.secrets=[JUDGE]", "--json")
    assert (tried.json["prompt"], "2 + 2" in tried.out) == ("[secret]?\n", False)
