"""rlrun's arguments before the real megatron-core: it must accept them, and resolve them as intended."""

import json
import random
import subprocess
import sys

import pytest

from rlrun.config.overrides import spell
from tests.helpers import AWKWARD, HEADLINE, ROOT, job, plan, require_rig

MEGATRON = ROOT / ".rigs" / "megatron"


@pytest.fixture
def megatron():
    require_rig((MEGATRON / "megatron").is_dir(), "megatron-core is not installed: run `make rigs`")

    def ask(jobs, extra=()):
        cases = [
            {
                "args": [*one.command.args, *extra],
                "variables": one.command.variables,
                "world_size": one.run.hardware.gpus,
            }
            for one in jobs
        ]
        command = [sys.executable, ROOT / "tests" / "rigs" / "megatron_parser.py", MEGATRON]
        result = subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return ask


def assert_resolved_as_intended(planned, verdict):
    assert verdict.get("refused") is None, planned.overrides
    run, algorithm, found = planned.run, planned.run.algorithm, verdict["resolved"]
    # How Megatron's loop counts the updates that it takes from one rollout.
    updates = (
        found["grpo_prompts_per_step"]
        * found["grpo_group_size"]
        // found["global_batch_size"]
        * found["grpo_iterations"]
    )
    assert updates == algorithm.minibatches * algorithm.passes
    intended = {
        "grpo_group_size": algorithm.group_size,
        "grpo_prompts_per_step": algorithm.prompts_per_step,
        "grpo_clamp_eps_lower": algorithm.clamp_eps_lower,
        "grpo_clamp_eps_upper": algorithm.clamp_eps_upper,
        "grpo_kl_beta": algorithm.kl_beta,
        "calculate_per_token_loss": algorithm.loss_aggregation == "token_mean",
        "rl_default_temperature": run.rollout.temperature,
        "seq_length": run.rollout.max_total_tokens,
        "inference_max_seq_length": run.rollout.max_total_tokens,
        "lr": run.optim.lr,
        "lr_decay_style": run.optim.schedule,
        "lr_warmup_iters": run.optim.warmup_steps * updates,
        "train_iters": run.run.steps * updates,
        "save_interval": (run.run.save_every or run.run.steps) * updates,
        "exit_interval": run.run.exit_every and run.run.exit_every * updates,
        "optimizer_cpu_offload": run.optim.offload,
        "recompute_granularity": "full" if run.model.recompute else None,
        "num_layers": 118,
        "finetune": False,
        "load": found["save"],
        "attention_dropout": 0,
        "hidden_dropout": 0,
    }
    assert {name: found[name] for name in intended} == intended, planned.overrides


def test_the_headline_and_its_variations(megatron):
    variations = [[], ["env=gsm8k"], ["algorithm.minibatches=4"], ["hardware=4x8h100"], ["hardware=8x8h100"]]
    variations += [
        [f"algorithm.group_size={size}", f"algorithm.minibatches={n}"] for size in (8, 24, 32) for n in (1, 4)
    ]
    jobs = [job(*HEADLINE, *overrides) for overrides in variations]
    jobs.append(job(*HEADLINE, f"model.megatron_checkpoint={spell('/' + AWKWARD)}", "native.megatron.wandb-entity=-a"))
    verdicts = megatron(jobs)
    for planned, verdict in zip(jobs, verdicts, strict=True):
        assert_resolved_as_intended(planned, verdict)
    headline = verdicts[0]["resolved"]
    assert (headline["global_batch_size"], headline["seq_length"], headline["rl_default_temperature"]) == (
        1024,
        12000,
        1.2,
    )
    assert verdicts[-1]["resolved"]["pretrained_checkpoint"] == "/" + AWKWARD
    assert verdicts[-1]["resolved"]["wandb_entity"] == "-a"


def test_the_parser_does_refuse_the_scripts_fault(megatron):
    (verdict,) = megatron([job(*HEADLINE)], extra=["--model-temperature", "1.2"])
    assert "unrecognized arguments: --model-temperature" in verdict["refused"]


def test_random_runs_that_rlrun_accepts(megatron, samples):
    choices = {
        "env": ["dapo", "gsm8k"],
        "hardware": ["1x8h100", "2x8h100", "4x8h100", "6x8h100", "8x8h100"],
        "model.parallel.tensor": [1, 2, 3, 4, 8, 16],
        "model.parallel.pipeline": [1, 2, 4],
        "model.parallel.context": [1, 2, 3],
        "model.recompute": [True, False],
        "algorithm.group_size": [2, 5, 8, 24],
        "algorithm.prompts_per_step": [3, 16, 48],
        "algorithm.minibatches": [1, 2, 3, 4],
        "algorithm.passes": [1, 2, 3],
        "algorithm.kl_beta": [0, 1e-5],
        "algorithm.loss_aggregation": ["token_mean", "sequence_mean"],
        "rollout.max_total_tokens": [4096, 8191, 12000],
        "rollout.top_p": [0.9, 1],
        "optim.schedule": ["constant", "linear", "cosine"],
        "optim.warmup_steps": [0, 7, 400],
        "optim.grad_clip": [None, 0.5],
        "optim.micro_batch_size": [None, 2, 3],
        "optim.offload": [True, False],
        "run.steps": [1, 33, 1000],
        "run.save_every": [None, 7, 16],
        "run.exit_every": [None, 5],
        "run.eval_every": [None, 3],
        "run.keep_every": [None, 10],
        "run.keep_checkpoints": [None, 1, 3],
    }
    rng, jobs = random.Random(0), []
    while len(jobs) < samples(30, 200):
        overrides = [f"{key}={spell(rng.choice(choices[key]))}" for key in rng.sample(list(choices), 8)]
        planned = plan("model=nemotron5_56b", *overrides)
        if not planned.is_refused(launching=False):
            jobs.append(planned.runs[0].job)
    for planned, verdict in zip(jobs, megatron(jobs), strict=True):
        assert_resolved_as_intended(planned, verdict)
