"""On each real trainer, the sample log has what was drawn, dropped groups and a framework's own env included."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

from rlrun.runtime.metrics import read_rows
from tests.helpers import write
from tests.launch.cluster import variables
from tests.training import task
from tests.training.sample_log import differences, logged
from tests.training.task import GROUP, HELD_OUT, PROMPTS, RESPONSE_TOKENS
from tests.training.trainers import TRAINERS

pytestmark = pytest.mark.heavy

QUESTIONS = [f"{at // 10} {at % 10}" for at in range(80)]
# Most prompts are worth nothing, whatever the response.
REWARD = f"""
    import json, os
    from pathlib import Path

    def score(response, prompt):
        root, counts = Path(os.environ["ROOT"]), prompt[-1] in "159"
        value = counts * sum(map(int, filter(str.isdigit, response))) / 16
        if Path(__file__).is_relative_to(root) and prompt not in {HELD_OUT}:
            with (root / "calls.jsonl").open("a") as file:
                print(json.dumps([prompt, response, value]), file=file)
        return {{"score": value, "counts": counts}}
"""
OWN_REWARD = """
    def value(text):
        return sum(map(int, filter(str.isdigit, text))) / 16

    def for_verl(solution_str, **_):
        return {"score": value(solution_str), "letters": len(solution_str)}

    async def for_slime(args, sample, **_):
        return value(sample.response)
"""


@pytest.mark.parametrize(
    "trainer", [pytest.param(name, marks=[pytest.mark.slow] * (name != "embedded")) for name in TRAINERS]
)
def test_the_reward_is_of_all_samples_drawn_and_before_the_penalty(trainer, node):
    task.write_model()
    task.write_problems(QUESTIONS)
    write("reward.py", REWARD)
    # Nearly every response meets the limit and has the whole penalty, so flat groups stay flat.
    dapo = ("algorithm.dynamic_sampling=true", "rollout.max_response_tokens=2", "algorithm.overlong_fraction=0.5")
    evaluation = ("run.save_samples=all", "run.eval_every=2", "rollout.eval_samples=2", "rollout.eval_temperature=1")
    folder = node.train(
        *TRAINERS[trainer](), *task.SETTINGS, *variables(ROOT=Path.cwd()), *dapo, *evaluation, "run.steps=2"
    )

    steps, rows = logged(folder, "train"), read_rows(folder)
    groups = [group for step in steps.values() for group in step]
    assert (list(steps), {len(group) for group in groups}) == ([1, 2], {GROUP})
    assert {len({sample["prompt"] for sample in group}) for group in groups} == {1}
    assert len(groups) > 2 * PROMPTS
    assert not {word for group in groups for one in group for word in one["response"].split()} & {
        "<bos>",
        "<eos>",
        "<pad>",
    }
    calls = Counter(tuple(json.loads(line)) for line in Path("calls.jsonl").read_text().splitlines())
    in_log = Counter((sample["prompt"], sample["response"], sample["score"]) for group in groups for sample in group)
    assert in_log == calls or (trainer == "slime" and in_log <= calls)  # It abandons groups once it has enough.
    assert [[sample["prompt"] for sample in group] for group in logged(folder, "eval")[2]] == [
        [one] * 2 for one in HELD_OUT
    ]
    assert differences(folder, rows) == []


def own_env(trainer):
    reward = write("own_reward.py", OWN_REWARD)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    truth = {"ground_truth": "7"}
    row = {
        "verl": {"data_source": "digits", "reward_model": truth},
        "skyrl": {"data_source": "digits", "env_class": "gsm8k", "reward_spec": truth},
        "slime": {"label": "7"},
    }[trainer]
    for name, part in (("own.jsonl", chats[4:]), ("own_held_out.jsonl", chats[:4])):
        write(name, "".join(json.dumps({"prompt": chat, **row}) + "\n" for chat in part))
    grader = {
        "verl": {"reward.custom_reward_function.path": reward, "reward.custom_reward_function.name": "for_verl"},
        "skyrl": {"environment.env_class": "gsm8k"},
        "slime": {"custom-rm-path": "own_reward.for_slime", "input-key": "prompt", "label-key": "label"}
        | {"apply-chat-template": "true"},
    }[trainer]
    files = ["env=native", "env.train_data=own.jsonl", "env.eval_data=own_held_out.jsonl"]
    return [*files, *(f"native.{trainer}.{name}={value}" for name, value in grader.items())]


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["verl", "skyrl", "slime"])
def test_a_frameworks_own_env_is_logged_too(trainer, node):
    task.write_model()
    settings = [one for one in task.SETTINGS if not one.startswith("env")]
    rig = [one.replace("PYTHONPATH='", f"PYTHONPATH='{Path.cwd()}:") for one in TRAINERS[trainer]()]
    folder = node.train(*rig, *settings, *own_env(trainer), "run.steps=2", "run.eval_every=2")

    steps, rows = logged(folder, "train"), read_rows(folder)
    assert [[len(group) for group in groups] for groups in steps.values()] == [[GROUP] * PROMPTS] * 2
    for row, groups in zip(rows[1:], steps.values(), strict=True):
        samples = [sample for group in groups for sample in group]
        assert row["response_tokens"] == pytest.approx(fmean(sample["tokens"] for sample in samples))
        assert {sample["answer"] for sample in samples} == {"7"}
        assert all(any(question in sample["prompt"] for question in QUESTIONS[4:]) for sample in samples)
        assert all(sample["tokens"] == RESPONSE_TOKENS for sample in samples if sample["finish"] == "length")
        digits = [sum(map(int, filter(str.isdigit, sample["response"]))) for sample in samples]
        assert [sample["score"] for sample in samples] == [one / 16 * (trainer != "skyrl") for one in digits]
    assert {step: len(groups) for step, groups in logged(folder, "eval").items()} == {0: 4, 2: 4}
    assert differences(folder, rows) == []
