import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from rlrun import envs, health
from rlrun.embedded import objective
from rlrun.embedded.prompts import Order
from rlrun.findings import RlrunError
from rlrun.runtime.reward import Result
from tests.helpers import untimed_rows, write

pytestmark = pytest.mark.heavy

METRICS = {"step", "reward", "entropy", "clip_fraction", "response_tokens", "loss", "grad_norm", "lr", "logprob_gap"}
OF_SAMPLES = {"pass@1", "pass@2", "pass@4", "pass@8", "truncated", "truncated_pass", "flat_groups", "samples"}


def remarks(one, rows):
    return {remark.code: remark.message for remark in health.remarks(one.run, rows, one.run_dir, "RUN")}


def trained(one):
    one.train()
    return untimed_rows(one.run_dir)


def saved_weights(one):
    (file,) = (one.run_dir / "model").glob("*.safetensors")
    return load_file(file)


@pytest.mark.parametrize("seed", range(5))
def test_the_tiny_model_learns_to_copy(trainer, seed):
    rows = trained(one := trainer(f"run.seed={seed}"))
    assert rows[0]["eval_reward"] < 0.3
    assert rows[-1]["eval_reward"] >= 0.95
    assert [row["step"] for row in rows] == list(range(101))
    assert [row["step"] for row in rows if "eval_reward" in row] == [0, 20, 40, 60, 80, 100]
    assert set(rows[1]) == METRICS | OF_SAMPLES
    assert [remarks(one, rows[:end]) for end in range(len(rows) + 1)] == [{}] * 102


@pytest.mark.parametrize(
    ("overrides", "reward", "code"),
    [
        ("optim.lr=0.3", None, "no-gradient"),
        ("env.reward=reward.py", "0.5", "no-gradient"),
        ("env.reward=reward.py", "1", "no-gradient"),
        ("env.reward=reward.py", "response.split().count(answer) / 3", "mostly-truncated"),
    ],
)
def test_a_planted_fault_gets_its_remark(trainer, overrides, reward, code):
    write("reward.py", f"def score(response, answer):\n    return {reward}")
    one = trainer(overrides, "run.steps=20")
    assert "`rlrun samples RUN --step 20`" in remarks(one, trained(one))[code]


def test_a_run_that_diverges_records_it(trainer):
    one = trainer("optim.lr=1e30")
    with pytest.raises(RlrunError):
        one.train()
    assert " is nan from step " in remarks(one, untimed_rows(one.run_dir))["diverged"]


def test_with_the_advantages_sign_flipped_it_fails_to_learn(trainer, monkeypatch):
    honest = objective.group_advantages
    monkeypatch.setattr(objective, "group_advantages", lambda *given: [-advantage for advantage in honest(*given)])
    assert trained(trainer())[-1]["eval_reward"] < 0.05


@pytest.mark.parametrize("device", ["1gpu", "mps"])
def test_it_learns_on_a_gpu(trainer, device):
    if not {"1gpu": torch.cuda, "mps": torch.mps}[device].is_available():
        pytest.skip(f"this machine has no device for hardware={device}")
    assert trained(trainer(f"hardware={device}"))[-1]["eval_reward"] >= 0.95


@pytest.mark.parametrize("lora", [0, 4])
def test_it_learns_in_bf16(trainer, lora):
    rows = trained(
        trainer("native.embedded.precision=bf16", f"model.lora.rank={lora}", "run.steps=60", "algorithm.kl_beta=0.001")
    )
    assert rows[-1]["eval_reward"] >= rows[0]["eval_reward"] + 0.3


@pytest.mark.parametrize(
    "overrides",
    ["algorithm.kl_beta=0.1 optim.schedule=cosine optim.warmup_steps=2", "model.lora.rank=4 algorithm.kl_beta=0.1"],
)
def test_resuming_is_exact(trainer, overrides):
    settings = [*overrides.split(), "run.steps=9", "rollout.max_response_tokens=2", "env.reward=exact_match"]
    straight = trainer(*settings, "run.root=straight")
    expected = trained(straight)
    for stop in (4, 8, 9):
        resumed = trainer(*settings, "run.root=resumed", "run.exit_every=4")
        rows = trained(resumed)
        assert rows[-1]["step"] == stop
        with (resumed.run_dir / "metrics.jsonl").open("a") as file:  # An unsaved step, and a torn line.
            file.write(json.dumps({"step": stop + 1}) + '\n{"step": 1')
    assert rows == expected
    assert any(row.get("grad_norm") for row in rows[5:])
    torch.testing.assert_close(saved_weights(resumed), saved_weights(straight), atol=0, rtol=0)


@pytest.mark.parametrize("lora", [0, 8])
def test_the_saved_model_loads_and_has_learnt(trainer, lora):
    one = trainer(f"model.lora.rank={lora}", "run.steps=40")
    reported = trained(one)[-1]["eval_reward"]
    loader = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    model, tokenizer = (
        loader.from_pretrained(one.run_dir / "model"),
        transformers.AutoTokenizer.from_pretrained(one.run_dir / "model"),
    )
    problems = envs.load("copy", None).held_out
    prompts = tokenizer([problem.prompt[0].content for problem in problems], return_tensors="pt").input_ids
    answers = tokenizer.batch_decode(model(prompts).logits[:, -1:].argmax(-1))
    correct = sum(answer == problem.answer for answer, problem in zip(answers, problems, strict=True))
    assert correct / len(problems) == pytest.approx(reported)
    assert reported > 0.3


@pytest.mark.parametrize("family", ["gpt2", "mistral", "mamba"])
@pytest.mark.parametrize("lora", [0, 2])
def test_any_causal_model_in_a_folder_trains_and_resumes(trainer, small_model, family, lora):
    small_model(family).save_pretrained("weights")
    trainer().tokenizer.save_pretrained("weights")
    for steps in (1, 2):
        one = trainer(
            f"model.lora.rank={lora}",
            f"run.steps={steps}",
            base=["model=hf", "env=copy", "model.path=weights", "rollout.temperature=5"],
        )
        rows = trained(one)
    assert [row["step"] for row in rows] == [0, 1, 2]
    assert any(row["grad_norm"] > 0 for row in rows[1:])


@pytest.mark.parametrize(
    ("limits", "room"),
    [
        ("rollout.max_response_tokens=5", 5),
        ("rollout.max_response_tokens=null rollout.max_total_tokens=7", 3),
        ("rollout.max_response_tokens=2 rollout.max_total_tokens=7 rollout.max_prompt_tokens=4", 2),
    ],
)
def test_length_limits_on_prompts_of_four_tokens(trainer, limits, room):
    one = trainer(*limits.split())
    assert {prompt.max_response_tokens for prompt in one.order.batch(1)} == {room}
    assert 1 < one.train_step(1)["response_tokens"] <= room


def test_top_p_reaches_the_sampler(trainer):
    # The smallest nucleus is one token, so a group's samples are all alike and nothing is learnt.
    assert trainer("rollout.top_p=0.001").train_step(1)["grad_norm"] == 0


@pytest.mark.parametrize(
    ("overrides", "part"), [("rollout.max_prompt_tokens=3", "Only 0 of 800"), ("optim.lr=1e30", "diverged")]
)
def test_a_run_that_cannot_train_says_why(trainer, overrides, part, monkeypatch):
    monkeypatch.setattr("rlrun.plan.probe._count", lambda *_: None)  # As if the plan had no tokenizer.
    with pytest.raises(RlrunError, match=part):
        trainer(overrides).train()


def test_damaged_weights_are_a_plain_error(trainer, small_model):
    small_model("llama").save_pretrained("weights")
    Path("weights/model.safetensors").write_bytes(b"cut short")
    with pytest.raises(RlrunError, match="cannot be loaded as a causal language model"):
        trainer(base=["model=hf", "model.path=weights"])


def test_each_epoch_visits_prompts_once_in_a_new_order():
    order = Order(range(10), per_step=3, seed=0)
    first, second = ([prompt for step in steps for prompt in order.batch(step)] for steps in ([1, 2, 3], [4, 5, 6]))
    assert len(set(first)) == len(set(second)) == 9
    assert first != second
    assert Order(range(10), per_step=3, seed=1).batch(1) != first[:3]


def test_without_shuffling_the_data_keeps_its_order(trainer):
    expected = [problem.answer for problem in envs.load("copy", None).train[16:32]]
    assert [
        json.loads(prompt.problem.for_reward)[0] for prompt in trainer("env.shuffle=false").order.batch(2)
    ] == expected


@pytest.mark.parametrize(
    "algorithm",
    ["dapo", "dr_grpo", "gspo", "cispo", "rloo", "reinforce_pp algorithm.prompts_per_step=64"],
)
def test_each_algorithm_learns(trainer, algorithm):
    assert trained(trainer(*f"algorithm={algorithm}".split()))[-1]["eval_reward"] >= 0.6


def trained_on(one, monkeypatch):
    seen = []
    monkeypatch.setattr(one.learner, "learn", lambda samples, lr: seen.extend(samples) or {})
    one.train_step(1)
    return seen


def test_dynamic_sampling_fills_a_step_with_groups_that_disagree(trainer, monkeypatch):
    def flat_groups(*overrides):
        samples = trained_on(trainer(*overrides), monkeypatch)
        assert len(samples) == 16 * 8
        return sum(len({sample.reward for sample in samples[first : first + 8]}) == 1 for first in range(0, 128, 8))

    assert flat_groups() > 0
    assert flat_groups("algorithm.dynamic_sampling=true") == 0
    assert flat_groups("algorithm.dynamic_sampling=true", "rollout.top_p=0.001") == 16


def test_the_overlong_penalty_grows_over_the_buffer(trainer, monkeypatch):
    one = trainer("rollout.max_response_tokens=10", "algorithm.overlong_fraction=0.4", "algorithm.overlong_penalty=2")
    one.grader._pools[0][0].call = lambda response, problem: {"score": 1.0, "extras": {}}
    by_length = {len(sample.response): sample.reward for sample in trained_on(one, monkeypatch)}
    assert [by_length[length] for length in range(5, 11)] == [1, 1, 0.5, 0, -0.5, -1]


def test_evaluation_samples_as_told(trainer):
    one, responses = trainer("rollout.eval_temperature=1", "rollout.eval_samples=4"), []
    one.grader.score_all = lambda given, *_: responses.extend(given) or [Result(0, 0)] * len(given)
    one.evaluate(0)
    assert len(responses) == 4 * 200
    assert sum(len(set(responses[first : first + 4])) > 1 for first in range(0, 800, 4)) > 150
    narrow = trainer("rollout.eval_temperature=1", "rollout.eval_top_p=0.001")
    assert narrow.evaluate(0) == trainer().evaluate(0)


def test_a_deleted_checkpoint_is_a_plain_error(trainer):
    one = trainer("run.steps=1")
    one.train()
    shutil.rmtree(one.run_dir / "checkpoints" / "step_000001")
    with pytest.raises(RlrunError, match="start over with --fresh"):
        trainer("run.steps=2").train()


def test_a_run_keeps_its_precision_on_another_machine(trainer, monkeypatch):
    monkeypatch.setattr("rlrun.probe.machine.has_bf16", lambda: True)
    monkeypatch.setattr("rlrun.backends.embedded.options.FEW_WEIGHTS", 0)
    first = trainer("run.steps=1")
    first.train()
    monkeypatch.setattr("rlrun.probe.machine.has_bf16", lambda: False)
    later = [trainer("run.steps=2"), trainer("run.seed=1")]
    assert [one.policy.low_precision for one in (first, *later)] == [True, True, False]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP on Linux")
@pytest.mark.parametrize(("policy", "spins"), [({}, 5000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_openmp_is_told_to_spin_briefly(monkeypatch, policy, spins):
    monkeypatch.delenv("OMP_WAIT_POLICY")
    variables = os.environ | policy | {"OMP_DISPLAY_ENV": "VERBOSE"}
    said = subprocess.run([sys.executable, "-m", "rlrun.embedded", "."], env=variables, capture_output=True, text=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in said.stderr
