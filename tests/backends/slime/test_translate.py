import argparse
import functools
import json
import random

import pytest

from rlrun import backends
from rlrun.backends.slime.versions import V0_3_1
from rlrun.backends.support import VOCABULARY
from rlrun.config.overrides import format_value
from rlrun.plan.planner import open_catalog
from tests.helpers import AWKWARD, findings, fixed, job, plan, write

SLIME = ("model=qwen3_4b", "env=dapo", "backend=slime", "hardware=2x8h100")
OWN_GRADER = (*SLIME, "env.reward=null")
SEPARATE = ("rollout.separate_gpus=8", "run.eval_every=null")


@functools.cache
def recorded_parser():
    """slime's parser, as far as it is recorded. Unlike slime's, it refuses a flag that it does not know."""
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False, argument_default=argparse.SUPPRESS)
    types = {"int": int, "float": float, "json": json.loads, "str": str}
    for name in V0_3_1.table().names:
        flag = V0_3_1.table().find(name)
        kind, *as_list = flag.types
        if kind == "bool":
            options = {"action": "store_true"}
        elif kind in types:
            nargs = "+" if as_list else None
            options = {"type": types[kind], "nargs": nargs, "choices": flag.choices or None}
        else:
            options = {"nargs": "*"}
        parser.add_argument(f"--{name}", dest=name, **options)
    return parser


def parse(planned):
    names = [argument.words[0].partition("=")[0] for argument in planned.command.arguments]
    assert len(names) == len(set(names))
    return vars(recorded_parser().parse_args(planned.command.args))


def flags_of(*overrides):
    return parse(job(*OWN_GRADER, *overrides))


usual_flags = functools.cache(flags_of)


def changes(*overrides):
    before, after = usual_flags(), flags_of(*overrides)
    return {
        name: after.get(name)
        for name in (before | after).keys() - {"load", "save"}
        if before.get(name) != after.get(name)
    }


def assert_slime_would_run_it(planned):
    """The assertions of slime's and Megatron's start-up, and that the flags add up to the Run."""
    run, flags = planned.run, parse(planned)
    samples = flags["rollout-batch-size"] * flags["n-samples-per-prompt"]
    assert samples == run.algorithm.prompts_per_step * run.algorithm.group_size
    assert samples == flags["global-batch-size"] * flags["num-steps-per-rollout"]
    assert flags["num-steps-per-rollout"] == run.algorithm.minibatches
    assert flags["lr-warmup-iters"] * flags["global-batch-size"] == run.optim.warmup_steps * samples

    training = flags["actor-num-nodes"] * flags["actor-num-gpus-per-node"]
    generating = flags["rollout-num-gpus"]
    assert run.hardware.gpus == (max(training, generating) if "colocate" in flags else training + generating)
    assert generating % flags["rollout-num-gpus-per-engine"] == 0
    replica = (
        flags["tensor-model-parallel-size"] * flags["pipeline-model-parallel-size"] * flags["context-parallel-size"]
    )
    assert training % replica == 0
    assert flags["global-batch-size"] % (training // replica * flags["micro-batch-size"]) == 0

    assert (flags["eps-clip"], flags["eps-clip-high"]) == (run.algorithm.clamp_eps_lower, run.algorithm.clamp_eps_upper)
    assert (flags["kl-loss-coef"], "use-kl-loss" in flags) == (run.algorithm.kl_beta, run.algorithm.kl_beta > 0)
    assert (flags.get("tis-clip"), "use-tis" in flags) == (run.algorithm.tis_cap, run.algorithm.tis_cap is not None)
    assert ("calculate-per-token-loss" in flags) == (run.algorithm.loss_aggregation == "token_mean")
    assert (flags["lr"], flags["lr-decay-style"]) == (run.optim.lr, run.optim.schedule)
    assert flags["attention-dropout"] == flags["hidden-dropout"] == 0
    assert ("use-dynamic-batch-size" in flags) == ("max-tokens-per-gpu" in flags)
    assert ("eval-interval" in flags) == ("eval-prompt-data" in flags)
    assert ("num-rollout" in flags) != ("num-epoch" in flags)


@pytest.mark.parametrize("model", open_catalog().options("model"))
def test_every_shipped_model_and_algorithm_is_parsed_or_refused_for_what_slime_lacks(model):
    algorithms = open_catalog().options("algorithm")
    planned = plan(
        f"model={model}", "backend=slime", "env=dapo", "hardware=8x8h100", "algorithm=glob(*)", multirun=True
    )
    accepted = set()
    for run in planned.runs:
        if not any(finding.level == "error" for finding in run.findings):
            assert_slime_would_run_it(run.job)
            accepted.add(run.job.run.algorithm.name)
    has_flags = model.startswith(("qwen", "llama"))
    assert accepted == (set(algorithms) - {"dr_grpo", "rloo"} if has_flags else set())


CHOICES = {
    "hardware.nodes": [2, 3, 4],
    "algorithm.policy_loss": ["ppo", "ppo", "gspo", "cispo"],
    "algorithm.clamp_eps_lower": [0, 3e-4, 0.2],
    "algorithm.clamp_eps_upper": [0.28, 4],
    "algorithm.dual_clip": [None, None, 3],
    "algorithm.prompts_per_step": [32, 48, 96],
    "algorithm.group_size": [4, 12, 16],
    "algorithm.minibatches": [1, 2, 4],
    "algorithm.kl_beta": [0, 1e-5, 0.04],
    "algorithm.kl_estimator": ["k1", "k2", "k3"],
    "algorithm.entropy_bonus": [0, 1e-3],
    "algorithm.tis_cap": [None, 2],
    "algorithm.dynamic_sampling": [False, True],
    "algorithm.normalize_by_std": [False, True],
    "algorithm.loss_aggregation": ["token_mean", "sequence_mean"],
    "rollout.top_p": [1, 0.9],
    "rollout.max_prompt_tokens": [None, 512],
    "rollout.max_total_tokens": [None, 16384],
    "rollout.separate_gpus": [0, 8],
    "rollout.engine_gpus": [1, 2, 4, 8],
    "rollout.engine_memory_fraction": [None, 0.7],
    "rollout.asynchronous": [False, False, True],
    "rollout.partial": [False, True],
    "optim.lr": [1e-6, 3e-5],
    "optim.schedule": ["constant", "cosine", "linear"],
    "optim.warmup_steps": [0, 7],
    "optim.grad_clip": [None, 1],
    "optim.micro_batch_size": [None, None, 2],
    "optim.micro_batch_tokens": [None, 9216],
    "optim.offload": [False, True],
    "model.recompute": [False, True],
    "model.parallel.tensor": [1, 2, 4],
    "model.parallel.pipeline": [1, 2],
    "model.parallel.context": [1, 2],
    "run.epochs": [None, 2],
    "run.eval_every": [None, 5],
    "run.save_every": [None, 3],
    "run.seed": [0, 2**31],
}


def random_settings(rng):
    """Free of the conflicts that would have most runs refused."""
    drawn = {key: rng.choice(values) for key, values in CHOICES.items()}
    if drawn["algorithm.policy_loss"] != "ppo":
        drawn["algorithm.dual_clip"] = None
    if drawn["optim.micro_batch_tokens"]:
        drawn["optim.micro_batch_size"] = None
    if drawn["rollout.asynchronous"]:
        drawn |= {"rollout.separate_gpus": 8, "run.eval_every": None, "algorithm.dynamic_sampling": False}
    return drawn | {"run.steps": None if drawn["run.epochs"] else 50}


def test_random_runs_that_rlrun_accepts_would_run(samples):
    rng, wanted = random.Random(0), samples(30, 200)
    for number in range(wanted * 3 // 2):
        write(f"conf/experiment/random{number}.yaml", f"# @package _global_\n{json.dumps(random_settings(rng))}")
    runs = plan("model=qwen3_8b", "env=dapo", "backend=slime", "experiment=glob(random*)", multirun=True).runs
    accepted = [run.job for run in runs if not any(finding.level == "error" for finding in run.findings)]
    assert len(accepted) >= wanted
    for planned in accepted:
        assert_slime_would_run_it(planned)


@pytest.mark.parametrize("version", ["0.3.1", "unverified"])
def test_each_version_accounts_for_the_whole_vocabulary(version):
    assert set(VOCABULARY) <= backends.get("slime").support[version].keys()


def test_a_minibatch_is_counted_in_samples():
    flags = flags_of("algorithm.prompts_per_step=64", "algorithm.group_size=16", "algorithm.minibatches=4")
    assert (flags["global-batch-size"], flags["num-steps-per-rollout"]) == (256, 4)


RATE_HOOK = {"custom-megatron-before-train-step-hook-path": "rlrun_slime_rates.record"}
APART = {"colocate": None, "sglang-mem-fraction-static": None}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("algorithm.kl_beta=0.01", {"kl-loss-coef": 0.01, "use-kl-loss": True, "kl-loss-type": "low_var_kl"}),
        ("algorithm.tis_cap=3", {"use-tis": True, "tis-clip": 3, "tis-clip-low": 0}),
        ("algorithm.dual_clip=3", {"eps-clip-c": 3}),
        ("algorithm.entropy_bonus=0.01", {"entropy-coef": 0.01}),
        ("algorithm.normalize_by_std=false", {"disable-grpo-std-normalization": True}),
        ("algorithm.policy_loss=gspo", {"advantage-estimator": "gspo"}),
        ("optim.warmup_steps=10", {"lr-warmup-iters": 40, **RATE_HOOK}),
        ("optim.grad_clip=null", {"clip-grad": 0}),
        ("optim.schedule=cosine", {"lr-decay-style": "cosine", "override-opt-param-scheduler": None, **RATE_HOOK}),
        ("optim.micro_batch_tokens=9216", {"use-dynamic-batch-size": True, "max-tokens-per-gpu": 9216}),
        ("model.parallel.tensor=2", {"tensor-model-parallel-size": 2, "sequence-parallel": True}),
        ("model.parallel.tensor=2 native.slime.sequence-parallel=false", {"tensor-model-parallel-size": 2}),
        ("model.megatron_checkpoint=/converted", {"ref-load": "/converted"}),
        ("rollout.separate_gpus=8", {**APART, "actor-num-nodes": 1, "rollout-num-gpus": 8}),
        (
            "hardware.nodes=1 rollout.separate_gpus=6",
            {**APART, "actor-num-nodes": 1, "actor-num-gpus-per-node": 2, "rollout-num-gpus": 6},
        ),
        ("rollout.max_total_tokens=10240", {}),
        ("rollout.max_total_tokens=4096 rollout.max_response_tokens=null", {"rollout-max-response-len": 2048}),
        (
            "rollout.eval_temperature=1 rollout.eval_top_p=0.7 rollout.eval_samples=32",
            {"eval-temperature": 1, "eval-top-p": 0.7, "n-samples-per-eval-prompt": 32},
        ),
        ("env.shuffle=false", {"rollout-shuffle": None}),
        ("run.seed=7", {"seed": 7, "rollout-seed": 7}),
        ("run.save_every=null", {"save-interval": 320}),
        ("run.epochs=2 run.save_every=null", {"num-rollout": None, "num-epoch": 2, "save-interval": 10**9}),
        ("native.slime.eval-prompt-data=[aime,/a.jsonl]", {"eval-prompt-data": ["aime", "/a.jsonl"]}),
    ],
)
def test_a_setting_changes_just_its_flags(overrides, expected):
    assert changes(*overrides.split()) == expected


def test_expandable_segments_are_off_where_the_trainer_is_offloaded():
    name, colocated = "PYTORCH_CUDA_ALLOC_CONF", ("model=qwen3_8b", "env=gsm8k", "backend=slime", "hardware=2x8h100")
    assert job(*colocated).command.variables[name] == "expandable_segments:False"
    assert name not in job(*colocated, "rollout.separate_gpus=8").command.variables
    assert fixed("conflict", *colocated, f"backend.variables.{name}=expandable_segments:True").level == "error"


def test_evaluation_is_greedy_and_not_at_the_rollouts_temperature():
    assert flags_of()["eval-temperature"] == 0


def test_one_command_starts_from_the_model_and_resumes_from_the_run_folder():
    planned = job(*SLIME, "model.path=/weights")
    flags = parse(planned)
    assert flags["ref-load"] == flags["hf-checkpoint"] == "/weights"
    assert flags["load"] == flags["save"] == str(planned.directory / "checkpoints")
    assert planned.command.marker.saved_step(planned.directory) == 0
    write(planned.directory / "checkpoints" / "latest_checkpointed_iteration.txt", "319")
    assert planned.command.marker.saved_step(planned.directory) == planned.facts.steps == 320
    assert job(*SLIME, "model.path=/weights", "run.steps=400").id == planned.id
    assert flags["override-opt-param-scheduler"]


@pytest.mark.parametrize(
    ("entrypoint", "start"),
    [("null", ["train.py"]), ("train_async.py", ["train_async.py"]), ("fork.train", ["-m", "fork.train"])],
)
def test_the_command_runs_in_the_checkout_which_comes_first_on_the_path(entrypoint, start):
    site = ("backend.python=/env/python", "backend.checkout=/slime", "site.megatron_checkout=/megatron")
    planned = job(*SLIME, *site, *SEPARATE, f"backend.entrypoint={entrypoint}")
    command = planned.command
    assert command.argv == ["/env/python", *start, *command.args]
    assert (command.directory, command.variables["PYTHONPATH"]) == (
        "/slime",
        f"/slime:/megatron:{planned.directory}/env",
    )


def test_awkward_text_arrives_unchanged():
    path, text = f"/{AWKWARD} ${{x}}", f"-{AWKWARD}"
    given = {"model.path": path, "env.train_data": path, "env.eval_data": path, "native.slime.label-key": text}
    flags = flags_of(*(f"{key}={format_value(value.replace('${', chr(92) + '${'))}" for key, value in given.items()))
    assert flags["hf-checkpoint"] == flags["prompt-data"] == flags["eval-prompt-data"][1] == path
    assert flags["label-key"] == text


def test_logging_keys_are_not_part_of_the_id():
    usual = job(*SLIME).id
    assert (
        job(*SLIME, "native.slime.use-wandb=true", "native.slime.wandb-group=g", "native.slime.log-passrate=true").id
        == usual
    )
    assert job(*SLIME, "native.slime.normalize-advantages=true").id != usual


def test_only_keys_for_memory_speed_or_logging_may_be_dropped_in_a_move():
    harmless = ["log-probs-chunk-size", "balance-data", "sglang-hicache-ratio", "wandb-project"]
    deciding = ["use-stateless-adam", "rollout-top-k", "sglang-kv-cache-dtype", "update-weights-interval"]
    assert list(filter(backends.get("slime").leaves_maths_alone, harmless + deciding)) == harmless


@pytest.mark.parametrize(
    ("overrides", "code", "words"),
    [
        ("rollout.top_p=0.5", "top-p-differs", "0.693"),
        ("algorithm.dynamic_sampling=true", "dynamic-sampling-differs", "without limit"),
        (f"rollout.asynchronous=true {' '.join(SEPARATE)}", "staleness-differs", "no bound"),
        ("rollout.max_total_tokens=9000", "length-differs", "10240 tokens, not 9000"),
        ("rollout.max_total_tokens=9000 rollout.max_response_tokens=null", "length-differs", "6952"),
        ("native.slime.apply-chat-template=false", "prompt-limit-differs", "2048"),
        ("native.slime.custom-config-path=/more.yaml", "unchecked-settings", "/more.yaml"),
        ("optim.schedule=linear", "schedule-differs", "4 updates"),
        ("optim.lr=1e-5 optim.weight_decay=0.1", "weight-decay-differs", "1e-06"),
    ],
)
def test_a_difference_is_told_to_the_runs_that_it_touches(overrides, code, words):
    (found,) = findings(*SLIME, *overrides.split(), code=code)
    assert words in found.message


def test_a_plain_run_is_told_of_no_difference():
    assert not [found for found in findings(*SLIME, "optim.weight_decay=0") if found.code.endswith("-differs")]
