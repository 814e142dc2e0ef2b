import itertools
import shutil
import sys
from pathlib import Path

import pytest

from rlrun.runtime.collector import Collector
from rlrun.runtime.metrics import read_rows
from rlrun.runtime.reward_failures import read_failures
from rlrun.runtime.state import log_path
from tests.backends.stand_in_runs import EVAL_SCORE, OVERLONG, PENALTIES, PROMPTS, SCORE, attempt, custom_env, frozen
from tests.helpers import RIGS, findings, job, megatron_flags, the_error

SLIME = ("model=qwen3_0_6b", "backend=slime", "hardware=1x1h100")
SMALL = ("algorithm.prompts_per_step=2", "algorithm.group_size=4", "algorithm.minibatches=2", "run.steps=2")
OWN_GRADER = ("env=gsm8k", "env.reward=null", "env.train_data=rows.jsonl", "env.eval_data=rows.jsonl")


@pytest.fixture
def checkout():
    Path("slime").mkdir()
    shutil.copy(RIGS / "slime_loop.py", "slime/train.py")
    return f"backend.checkout={Path('slime').absolute()}"


def without_packages(planned):
    """-S hides rlrun, and every other installed package."""
    return [sys.executable, "-S", planned.command.entrypoint, *planned.command.args]


def test_slime_trains_on_the_users_rows_and_reward_and_a_restart_keeps_the_history(checkout):
    planned = frozen(*SLIME, *custom_env(), *SMALL, *OVERLONG, "run.eval_every=1", checkout)
    rows, seen = attempt(planned, without_packages(planned))

    assert all([{"role": "user", "content": text}] in seen["prompts"] for text in PROMPTS)
    assert seen["rewards"] == [[SCORE - penalty for penalty in PENALTIES] * 2] * 2
    usual = {"reward": SCORE, "response_tokens": 6.75, "eval_reward": EVAL_SCORE}
    assert rows == [
        {"step": 0, "eval_reward": EVAL_SCORE},
        {"step": 1, **usual, "loss": -0.5},
        {"step": 2, **usual, "loss": -2.5},
    ]
    assert attempt(planned, without_packages(planned), number=2, from_step=1, FROM_ROLLOUT="1")[0] == rows


def test_the_reward_also_grades_a_group_at_once(checkout):
    settings = (*SMALL, *OVERLONG, "run.eval_every=null", "native.slime.group-rm=true")
    planned = frozen(*SLIME, *custom_env(), *settings, checkout)
    _, seen = attempt(planned, without_packages(planned))
    assert seen["rewards"] == [[SCORE - penalty for penalty in PENALTIES] * 2] * 2


@pytest.mark.parametrize("setting", ["run.eval_every=null", "native.slime.skip-eval-before-train=true"])
def test_a_run_of_no_steps_only_evaluates(checkout, setting):
    planned = frozen(*SLIME, *custom_env(), *SMALL, "run.steps=0", setting, checkout)
    rows, seen = attempt(planned, without_packages(planned))
    assert (rows, seen["rewards"]) == ([{"step": 0, "eval_reward": EVAL_SCORE}], [])


def test_without_an_evaluation_before_training_the_first_is_of_step_1(checkout):
    planned = frozen(
        *SLIME, *custom_env(), *SMALL, "run.eval_every=1", "native.slime.skip-eval-before-train=true", checkout
    )
    rows, _ = attempt(planned, without_packages(planned))
    assert [(row["step"], row["eval_reward"]) for row in rows] == [(1, EVAL_SCORE), (2, EVAL_SCORE)]


@pytest.mark.parametrize(("native", "limit"), [((), "100"), (("native.slime.eval-max-prompt-len=7",), "7")])
def test_the_prompt_limit_holds_for_held_out_rows_too(native, limit):
    words = list(
        job(*SLIME, *custom_env(), *SMALL, "run.eval_every=1", "rollout.max_prompt_tokens=100", *native).command.args
    )
    assert [value for flag, value in itertools.pairwise(words) if flag == "--eval-max-prompt-len"] == [limit]


def test_a_reward_that_fails_is_counted_and_slime_still_gets_numbers(checkout):
    reward = "def score(response, answer, row):\n    return float('nan') if row['question'][-1] == '1' else 1\n"
    planned = frozen(*SLIME, *custom_env(reward), *SMALL, "run.eval_every=null", "env.failed_reward=-1", checkout)
    _, seen = attempt(planned, without_packages(planned))
    assert sorted(seen["rewards"][0] + seen["rewards"][1]) == [-1] * 4 + [1] * 12
    assert read_failures(planned.directory).counts == {"not_a_number": 4}


def rows_from_log(planned, *messages):
    collector = Collector.begin(planned.directory, planned.command.metrics, attempt=1, from_step=0)
    prefix = "\x1b[36m(MegatronTrainRayActor pid=7)\x1b[0m 0/8 [00:00<?, ?it/s][2026-01-01 00:00:00] model.py:918 - "
    log_path(planned.directory, 1).write_text("".join(f"{prefix}{message}\n" for message in messages))
    collector.finish()
    return read_rows(planned.directory)


def test_the_coding_agents_metrics_come_from_slimes_log_and_not_from_what_the_model_wrote():
    rows = rows_from_log(
        frozen("experiment=coding_agent"),
        """First rollout sample: ["[2026-01-01 00:00:00] model.py:918 - step 5: {'train/loss': 1.0}"]""",
        "perf 0: {'rollout/response_len/mean': 7.0, 'perf/rollout_time': 7.0}",
        "rollout 0: {'rollout/response_lengths': 812.5, 'rollout/rewards': 0.0, 'rollout/raw_reward': 0.328125}",
        "step 0: {'train/loss': -1.5e-09, 'train/pg_loss': 7.0, 'train/entropy_loss': 0.4, 'train/pg_clipfrac': 0.0, "
        "'train/ppo_kl': 7.0, 'train/grad_norm': nan, 'train/lr-pg_0': 1e-06}",
        "critic-step 0: {'train/critic-grad_norm': 7.0}",
    )
    expected = {"reward": 0.328125, "response_tokens": 812.5, "loss": -1.5e-09, "entropy": 0.4, "clip_fraction": 0}
    assert rows == [{"step": 1, **expected, "lr": 1e-06}]


def test_slimes_own_grader_gets_no_adapter_and_its_evaluations_come_from_the_log():
    Path("rows.jsonl").write_text('{"prompt": "1 + 1?", "label": "2"}\n' * 64)
    planned = frozen(*SLIME, *OWN_GRADER, "run.eval_every=2")
    assert not planned.command.files
    assert not [name for name in megatron_flags(planned.command.args) if name.startswith("custom-")]
    others = (
        "'eval/held-out/response_len/mean': 70.0, 'eval/held-out-truncated_ratio': 1.0, 'eval/held-out-pass@2': 1.0"
    )
    rows = rows_from_log(planned, *(f"eval {at}: {{'eval/held-out': 0.{at}, {others}}}" for at in (0, 1, 11)))
    assert [(row["step"], row["eval_reward"]) for row in rows] == [(0, 0), (2, 0.1), (12, 0.11)]


def test_the_overlong_penalty_needs_rlruns_reward():
    assert job(*SLIME, "env=dapo", "algorithm=dapo").run.overlong_buffer_tokens
    Path("rows.jsonl").write_text('{"prompt": "1 + 1?", "label": "2"}\n' * 64)
    refusal = the_error(*SLIME, *OWN_GRADER, "algorithm.overlong_fraction=0.2")
    assert (refusal.code, refusal.keys) == ("unsupported", ("algorithm.overlong_fraction",))


@pytest.mark.parametrize(
    "native",
    [
        *("rm-type=math", "reward-key=score", "custom-rm-path=mine.reward", "input-key=question", "label-key=answer"),
        *("apply-chat-template=false", "metadata-key=extra", "eval-config=evals.yaml"),
    ],
)
def test_a_native_key_that_would_undo_the_adapter_is_refused(native):
    refusal = the_error(*SLIME, *custom_env(), *SMALL, f"native.slime.{native}")
    assert set(refusal.keys) == {f"native.slime.{native.partition('=')[0]}", "env.reward"}


def test_a_generator_that_may_grade_its_own_samples_gets_a_warning():
    generator = "native.slime.custom-generate-function-path=mine.generate"
    assert findings(*SLIME, *custom_env(), *SMALL, generator, code="reward-may-be-skipped", level="warning")
