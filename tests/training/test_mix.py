"""On each real trainer: a mix with two graders, two held-out sets, and the sampling keys."""

from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlrun.runtime.metrics import read_rows
from tests.helpers import write
from tests.training import task
from tests.training.sample_log import logged
from tests.training.task import RESPONSE_TOKENS
from tests.training.trainers import TRAINERS

pytestmark = pytest.mark.heavy
EACH = [pytest.param(name, marks=[pytest.mark.slow] * (name != "embedded")) for name in TRAINERS]

REWARDS = """
    def sevens(response):
        return response.split().count("7") / 8

    def digit_sum(response, answer):
        return sum(map(int, filter(str.isdigit, response))) / int(answer)
"""
GRADERS = {
    **dict.fromkeys(("many", "greedy"), lambda text: text.split().count("7") / 8),
    **dict.fromkeys(("few", "sampled"), lambda text: sum(map(int, filter(str.isdigit, text))) / 64),
}
SWITCH = "{% if enable_thinking is false %}3 1 4{% endif %}"


def write_sets():
    write("reward.py", REWARDS)
    write("many.csv", "\n".join(["question", *(f"{at // 10} {at % 10}" for at in range(40))]))
    for name, first, rows in (("few", 5, 3), ("greedy", 8, 3), ("sampled", 9, 2)):
        write(f"{name}.csv", "\n".join(["question,answer", *(f"{first} {at},64" for at in range(rows))]))


@pytest.mark.parametrize("trainer", EACH)
def test_a_mix_is_drawn_by_its_weights_and_each_set_has_its_grader_and_its_curve(trainer, node):
    task.write_model()
    write_sets()
    cold = 1 if trainer == "verl" else 0  # It has one temperature for all.
    sets = (
        "env.train_data={many:{data:many.csv,weight:3},few:{data:few.csv,reward:reward.py:digit_sum}}",
        f"env.eval_data.greedy={{data:greedy.csv,samples:2,temperature:{cold}}}",
        "env.eval_data.sampled={data:sampled.csv,samples:4,temperature:1,reward:reward.py:digit_sum}",
        "env.reward=reward.py:sevens",
    )
    settings = [one for one in task.SETTINGS if not one.startswith("env.")]
    command = (*TRAINERS[trainer](), *settings, *sets, "run.save_samples=all", "run.eval_every=2", "run.save_every=2")
    node.train(*command, "run.steps=2")
    folder = node.train(*command, "run.steps=4")

    steps, rows = logged(folder, "train"), {row["step"]: row for row in read_rows(folder)}
    drawn = [Counter(group[0]["source"] for group in groups) for groups in steps.values()]
    assert drawn == [{"many": 3, "few": 1}] * 4
    # The extension goes on where the run stopped.
    prompts = [group[0]["prompt"] for groups in steps.values() for group in groups]
    assert len({one for one in prompts if one[0] < "5"}) == 12
    assert len(set([one for one in prompts if one[0] == "5"][:3])) == 3
    evaluations = logged(folder, "eval")
    assert set(evaluations) - {0} == {2, 4}
    for prefix, suffix, by_step in (("source/", "/reward", steps), ("eval/", "", evaluations)):
        for step, groups in by_step.items():
            scores = {}
            for sample in (sample for group in groups for sample in group):
                assert sample["score"] == pytest.approx(GRADERS[sample["source"]](sample["response"]))
                scores.setdefault(sample["source"], []).append(sample["score"])
            assert {name: rows[step][prefix + name + suffix] for name in scores} == pytest.approx(
                {name: fmean(own) for name, own in scores.items()}
            )
    for step, groups in evaluations.items():
        assert [(group[0]["source"], len(group)) for group in groups] == [("greedy", 2)] * 3 + [("sampled", 4)] * 2
        assert [len({one["response"] for one in group}) > 1 for group in groups[3 * cold :]] == [False] * (
            3 - 3 * cold
        ) + [True] * 2
        assert rows[step]["eval_reward"] == pytest.approx((rows[step]["eval/greedy"] + rows[step]["eval/sampled"]) / 2)
        assert "eval/sampled/pass@4" in rows[step]


def greedy_response(prompt, **variables):
    tokenizer, model = AutoTokenizer.from_pretrained("weights"), AutoModelForCausalLM.from_pretrained("weights")
    tokens = tokenizer.apply_chat_template([[{"role": "user", "content": prompt}]], return_tensors="pt", **variables)
    answer = model.float().generate(tokens["input_ids"], max_new_tokens=RESPONSE_TOKENS, do_sample=False)
    return tokenizer.decode(answer[0, tokens["input_ids"].shape[1] :], skip_special_tokens=True).split()


@pytest.mark.parametrize("trainer", EACH)
def test_thinking_top_k_and_stop_give_what_transformers_gives(trainer, node):
    """An untrained model with tied embeddings repeats its prompt's last token, which shows the prompt that it had."""
    task.write_model()
    task.write_problems([f"1 {at}" for at in range(4)])
    write("reward.py", "def score(response):\n    return len(response) / 16")
    template = Path("weights/chat_template.jinja")
    template.write_text(template.read_text() + SWITCH)
    expected = {prompt: greedy_response(prompt, enable_thinking=False) for prompt in (f"1 {at}" for at in range(4))}
    assert all(response != greedy_response(prompt) for prompt, response in expected.items())
    # A prompt has its limit of tokens exactly, so one more would leave it out.
    sampling = ["rollout.thinking=false", "rollout.top_k=1", "rollout.max_prompt_tokens=8"]
    if trainer in ("embedded", "skyrl", "slime"):
        stop = expected["1 0"][:3]
        sampling.append(f"rollout.stop=['{' '.join(stop)}']")
        expected = {prompt: stop if words[:3] == stop else words for prompt, words in expected.items()}
    folder = node.train(*TRAINERS[trainer](), *task.SETTINGS, *sampling, "run.steps=1", "run.save_samples=all")

    samples = [sample for group in logged(folder, "train")[1] for sample in group]
    assert [sample["response"].split() for sample in samples] == [expected[sample["prompt"]] for sample in samples]
    assert len(samples) == task.SAMPLES
