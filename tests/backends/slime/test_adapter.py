import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from rlrun.runtime.collector import Collector
from rlrun.runtime.reward_failures import read_failures
from rlrun.runtime.state import log_path
from tests.backends.stand_in_runs import OVERLONG, PENALTIES, SCORE, custom_env, frozen
from tests.helpers import findings, job, megatron_flags, the_error, untimed_rows, write

SLIME = ("model=qwen3_0_6b", "backend=slime", "hardware=1x1h100")
SMALL = ("algorithm.prompts_per_step=2", "algorithm.group_size=4", "algorithm.minibatches=2", "run.steps=2")
OWN_GRADER = ("env=gsm8k", "env.reward=null", "env.train_data=rows.jsonl", "env.eval_data=rows.jsonl")


CALL_THE_REWARD = """
    import asyncio, importlib, json, sys, types

    module, _, name = sys.argv[1].rpartition(".")
    reward, rows = getattr(importlib.import_module(module), name), map(json.loads, open(sys.argv[2], "rb"))
    samples = [types.SimpleNamespace(**row, response="7", response_length=n) for row, n in zip(rows, (2, 6, 7, 12))]
    singly = [asyncio.run(reward(None, sample)) for sample in samples]
    print(json.dumps([singly, asyncio.run(reward(None, samples)), [one.metadata["raw_reward"] for one in samples]]))
"""


def in_run(planned, code, *args):
    """With the run's variables. -S hides rlrun, and every other installed package."""
    command = [sys.executable, "-S", write("call.py", code), *args]
    return subprocess.run(command, env=planned.command.variables, capture_output=True, text=True, check=True).stdout


def rewards(planned, flag="prompt-data"):
    """Of four samples one by one, of the same as a group, and as slime logs them."""
    flags = megatron_flags(planned.command.args)
    return json.loads(in_run(planned, CALL_THE_REWARD, *flags["custom-rm-path"], flags[flag][-1]))


def test_the_overlong_penalty_is_trained_on_but_neither_logged_nor_evaluated():
    planned = frozen(*SLIME, *custom_env(), *SMALL, *OVERLONG, "run.eval_every=1")
    penalised = [SCORE - penalty for penalty in PENALTIES]
    assert rewards(planned) == [penalised, penalised, [SCORE] * 4]
    assert rewards(planned, "eval-prompt-data") == [[0, 0, 0, 1]] * 3


@pytest.mark.parametrize(
    ("settings", "rollouts", "steps"),
    [
        ("run.eval_every=1", [0, 0, 1], [0, 1, 2]),
        ("run.eval_every=1 native.slime.skip-eval-before-train=true", [0, 1], [1, 2]),
        ("run.steps=0 run.eval_every=null native.slime.skip-eval-before-train=true", [0], [0]),
    ],
)
def test_evaluations_that_slime_numbers_alike_get_their_own_steps(settings, rollouts, steps):
    planned = frozen(*SLIME, *custom_env(), *SMALL, *settings.split())
    (hook,) = megatron_flags(planned.command.args)["custom-eval-rollout-log-function-path"]
    collector = Collector.begin(planned.directory, planned.command.metrics, attempt=1, from_step=0)
    calls = (f"{hook}({rollout}, args, dict(held_out=dict(rewards=[0, 1])))" for rollout in rollouts)
    in_run(planned, "\n".join([f"import {hook.partition('.')[0]}", "class args: custom_rm_path = None", *calls]))
    collector.finish()
    assert untimed_rows(planned.directory) == [{"step": step, "eval_reward": 0.5} for step in steps]


@pytest.mark.parametrize(("native", "limit"), [((), "100"), (("native.slime.eval-max-prompt-len=7",), "7")])
def test_the_prompt_limit_holds_for_held_out_rows_too(native, limit):
    words = list(
        job(*SLIME, *custom_env(), *SMALL, "run.eval_every=1", "rollout.max_prompt_tokens=100", *native).command.args
    )
    assert [value for flag, value in itertools.pairwise(words) if flag == "--eval-max-prompt-len"] == [limit]


def test_a_reward_that_fails_is_counted_and_slime_still_gets_numbers():
    reward = "def score(response, answer, row):\n    return float('nan') if row['question'][-1] == '1' else 1\n"
    planned = frozen(*SLIME, *custom_env(reward), *SMALL, "env.failed_reward=-1")
    assert rewards(planned) == [[1, -1, 1, 1]] * 3
    assert read_failures(planned.directory).counts == {"not_a_number": 2}


def rows_from_log(planned, *messages):
    collector = Collector.begin(planned.directory, planned.command.metrics, attempt=1, from_step=0)
    prefix = "\x1b[36m(MegatronTrainRayActor pid=7)\x1b[0m 0/8 [00:00<?, ?it/s][2026-01-01 00:00:00] model.py:918 - "
    log_path(planned.directory, 1).write_text("".join(f"{prefix}{message}\n" for message in messages))
    collector.finish()
    return untimed_rows(planned.directory)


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
    assert rows == [{"step": 1, **expected, "grad_norm": math.nan, "lr": 1e-06}]


def test_evaluations_come_from_the_log_where_the_hooks_are_the_users():
    Path("rows.jsonl").write_text('{"prompt": "1 + 1?", "label": "2"}\n' * 64)
    hooks = (f"native.slime.custom-{kind}-log-function-path=mine.log" for kind in ("rollout", "eval-rollout"))
    planned = frozen(*SLIME, *OWN_GRADER, "run.eval_every=2", *hooks)
    assert (planned.command.files, planned.command.logs_samples) == ({}, False)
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


def test_a_native_key_that_hides_the_step_takes_a_reward_for_failures():
    run = (*SLIME, *custom_env(), *SMALL, "native.slime.rollout-all-samples-process-path=mine.process")
    assert "env.failed_reward" in the_error(*run).keys
    assert findings(*run, "env.failed_reward=-9", code="failures-differ")
