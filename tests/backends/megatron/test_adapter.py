import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rlrun.runtime.collector import Collector
from rlrun.runtime.state import log_path
from tests.backends.stand_in_runs import EVAL_SCORE, OVERLONG, PENALTIES, PROMPTS, SCORE, attempt, custom_env, frozen
from tests.helpers import HEADLINE, RIGS, findings, job, megatron_flags, the_error, untimed_rows, write
from tests.training.sample_log import differences

pytestmark = pytest.mark.heavy

MEGATRON = ("model=qwen3_0_6b", "backend=megatron", "hardware=1x1h100")
SMALL = ("algorithm.prompts_per_step=2", "algorithm.group_size=4", "algorithm.minibatches=2", "run.eval_every=2")


@pytest.fixture
def checkout():
    folder = Path("Megatron LM").absolute()
    folder.mkdir()
    shutil.copy(RIGS / "megatron_rl.py", folder / "megatron.py")
    shutil.copy(RIGS / "megatron_loop.py", folder / "train_rl.py")
    return f"backend.checkout='{folder}'"


def scores(rows):
    return {row["step"]: row["eval_reward"] for row in rows}


def one_rank(planned):
    command = planned.command
    return [sys.executable, command.runner[-1], command.entrypoint, *command.args]


def test_the_agent_trains_on_the_users_rows_and_reward_and_a_restart_keeps_the_history(checkout):
    planned = frozen(*MEGATRON, *custom_env(), *SMALL, *OVERLONG, checkout, "run.steps=3")
    rows, seen = attempt(planned, one_rank(planned))

    assert (seen["argv"][1:], seen["name"]) == (planned.command.args, "__main__")
    assert seen["path"] == planned.command.directory
    assert seen["rewards"] == [[[SCORE - penalty for penalty in PENALTIES]] * 2] * 3
    trained = [asked["prompt"] for asked in seen["asked"] if asked["top_p"] == 0]
    assert len(trained) == 3 * 2 * 4
    assert all(prompt in [[{"role": "user", "content": text}] for text in PROMPTS] for prompt in trained)
    assert {asked["max_tokens"] for asked in seen["asked"]} == {8}
    greedy = [asked["prompt"][0]["content"] for asked in seen["asked"] if 0 < asked["top_p"] < 1e-3]
    assert greedy == [f"held out {answer}" for answer in (4, 5, 6, 7)]

    usual = {"reward": SCORE, "response_tokens": 6.75, "kl": 0.25, "clip_fraction": 0.625, "grad_norm": 3, "lr": 1e-6}
    usual["logprob_gap"] = (0.25 + 0.75) / 2
    assert differences(planned.directory, rows) == []
    assert [{name: row[name] for name in row.keys() & {"step", "loss", "eval_reward", *usual}} for row in rows] == [
        {"step": 1, **usual, "loss": -1.5, "grad_norm": math.nan},
        {"step": 2, **usual, "loss": -3.5, "eval_reward": EVAL_SCORE},
        {"step": 3, **usual, "loss": -5.5},
    ]
    assert attempt(planned, one_rank(planned), number=2, from_step=1, FROM_UPDATE="2")[0] == rows


def test_the_agent_evaluates_as_the_run_says(checkout):
    sampling = ("rollout.eval_temperature=0.6", "rollout.eval_top_p=0.9", "rollout.eval_samples=3")
    planned = frozen(*MEGATRON, *custom_env(), *SMALL, *sampling, checkout, "run.steps=2")
    rows, seen = attempt(planned, one_rank(planned))
    assert [(asked["temperature"], asked["top_p"]) for asked in seen["asked"][16:]] == [(0.6, 0.9)] * 4 * 3
    assert rows[-1]["eval_reward"] == EVAL_SCORE


def test_a_run_of_no_steps_only_evaluates(checkout):
    planned = frozen(*MEGATRON, *custom_env(), *SMALL, checkout, "run.steps=0", "run.eval_every=null")
    rows, seen = attempt(planned, one_rank(planned))
    assert (scores(rows), seen["rewards"]) == ({0: EVAL_SCORE}, [])


def test_a_prompt_over_the_limit_is_left_out_and_counted(checkout):
    overrides = custom_env()
    with Path("eval.jsonl").open("a") as rows:
        print(json.dumps({"question": "word " * 31, "answer": 7, "worth": 1}), file=rows)
    planned = frozen(*MEGATRON, *overrides, *SMALL, checkout, "run.steps=0", "rollout.max_prompt_tokens=30")
    assert scores(attempt(planned, one_rank(planned))[0]) == {0: EVAL_SCORE}
    assert "1 of the 5 prompts in eval.jsonl have more than 30 tokens" in log_path(planned.directory, 1).read_text()


@pytest.mark.parametrize("name", ["get_environment_rollouts", "start_text_gen_server", "get_trajectory_reward"])
def test_a_hook_without_a_target_stops_the_run(checkout, name):
    source = Path("Megatron LM/megatron.py")
    source.write_text(source.read_text().replace(name, "renamed"))
    planned = frozen(*MEGATRON, *custom_env(), *SMALL, checkout)
    ran = subprocess.run(one_rank(planned), cwd=planned.command.directory, capture_output=True, text=True)
    assert ran.returncode == 1
    assert re.search(rf"Use Megatron-LM at d98e8a64: .* which lacks \S+{name}\.$", ran.stderr)


def test_the_rope_factor_a_sampled_pad_token_and_a_small_kl_count(checkout):
    script = """
        import json, megatron, torch

        current, reference = torch.tensor([-1, -1 + 2**-8], dtype=torch.bfloat16)
        kl = megatron.calculate_grpo_loss(current_logprobs=current, ref_logprobs=reference).item()
        mask = megatron.get_ltor_masks_and_position_ids([7, 0], 0, pad_mask_loss=True)
        print(json.dumps([megatron.GPTModel(rope_scaling=True).rope_scaling_factor, mask, kl]))
    """
    write("Megatron LM/train_rl.py", script)
    planned = frozen(*HEADLINE, checkout)
    seen = json.loads(subprocess.check_output(one_rank(planned), cwd=planned.command.directory))
    assert seen == [32, [True, True], pytest.approx(2**-16 / 2, rel=0.02)]


def test_the_headline_keeps_its_agent_and_gets_metrics_in_rollouts(checkout):
    script = """
        import os, sys, torch
        from types import SimpleNamespace
        from megatron.rl import rl_utils
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter("tensorboard")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
        rl_utils.get_environment_rollouts(None, SimpleNamespace(num_groups=0))
        for done in range(4):
            writer.add_scalar("mean_reward", 0.123456789 * (done // 2), done)
            writer.add_scalar("rl/entropy_term", 0.3, done + 1)
        for name, value in {"dapo_eval_mean_pass_at_1": 0.5, "aime_eval_mean_pass_at_1": 0.1}.items():
            writer.add_scalar(name, value, 4)
        sys.exit(3)
    """
    write("Megatron LM/train_rl.py", script)
    planned = frozen(*HEADLINE, checkout, "algorithm.minibatches=2")
    assert megatron_flags(planned.command.args)["langrl-env-config"] == ["examples/rl/environment_configs/dapo.yaml"]
    collector = Collector.begin(planned.directory, planned.command.metrics, attempt=1, from_step=0)
    assert subprocess.run(one_rank(planned), cwd=planned.command.directory).returncode == 3
    collector.finish()
    assert untimed_rows(planned.directory) == [
        {"step": 1, "reward": 0},
        {"step": 2, "reward": 0.123456789, "eval_reward": 0.1},
    ]


def test_other_agents_evaluate_by_pass_at_1():
    (_, feed) = job(*MEGATRON, "env=gsm8k", "algorithm.minibatches=4").command.metrics
    names = ("pass_at_1", "pass_at_32", "greedy_reward")
    lines = [json.dumps({"step": 8, f"gsm8k_eval_mean_{name}": 0.5}).encode() for name in names]
    assert [feed.read(line) for line in lines] == [(2, {"eval_reward": 0.5}), (2, {}), (2, {})]


@pytest.mark.parametrize(
    "setting", ["algorithm.overlong_fraction=0.2", "rollout.eval_temperature=0.6", "rollout.eval_samples=4"]
)
def test_what_only_rlruns_agent_can_do_is_refused_for_megatrons_own_with_a_fix_that_works(setting):
    refusal = the_error(*MEGATRON, "env=gsm8k", setting)
    assert (refusal.code, refusal.keys) == ("unsupported", (setting.partition("=")[0],))
    assert "env.reward=math" in refusal.message
    planned = job(*MEGATRON, "env=gsm8k", setting, "env.reward=math")
    assert megatron_flags(planned.command.args)["langrl-env-config"] == [str(planned.directory / "env/agents.yaml")]


def test_native_keys_that_the_agent_would_override_are_not_dropped_in_silence():
    portable = (*MEGATRON, *custom_env(), *SMALL)
    assert the_error(*portable, "native.megatron.langrl-env-config=mine.yaml").code == "native-key-taken"
    assert not findings(*portable, code="no-effect")
    assert findings(*portable, "native.megatron.rl-prompts-per-eval=2", code="no-effect", level="warning")


def test_an_env_that_limits_only_its_responses_is_told_what_its_prompts_get():
    assert megatron_flags(job(*MEGATRON, "env=pick").command.args)["seq-length"] == [str(256 + 3)]
    assert "allows 256" in findings(*MEGATRON, "env=pick", code="length-differs")[0].message
