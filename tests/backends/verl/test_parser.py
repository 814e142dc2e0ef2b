"""rlrun's arguments before the real verl: it must accept them, resolve them as intended, and compute the same."""

import ast
import functools
import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError

from rlrun.backends.native.version import choose
from rlrun.backends.verl.backend import BACKEND
from rlrun.config.catalog import Catalog
from rlrun.config.overrides import format_value
from tests import parity
from tests.backends.verl.meaning import assert_as_intended
from tests.helpers import (
    AWKWARD,
    RIGS,
    job,
    plan,
    require_rig,
)
from tests.rigs.verl_config import (
    RIG,
    VERSIONS,
    composed,
    composed_quickly,
    resolved,
    variables,
)

pytestmark = pytest.mark.heavy

QWEN = ("model=qwen3_8b", "backend=verl")
ALGORITHMS = Catalog().options("algorithm")
ACTOR, MODEL, REF, ROLLOUT = (f"actor_rollout_ref.{role}" for role in ("actor", "model", "ref", "rollout"))


@pytest.fixture(scope="module", autouse=True)
def rig():
    require_rig((RIG / ".installed").is_file(), "verl is not installed: run `make rigs`")


@pytest.fixture(scope="module")
def ask(rig, tmp_path_factory):
    """Importing verl is slow, so one process answers all questions."""
    log = tmp_path_factory.mktemp("verl") / "stderr"
    with (
        log.open("w") as stderr,
        subprocess.Popen(
            [sys.executable, RIGS / "verl_oracle.py"],
            env=os.environ | variables("0.9.1"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        ) as oracle,
    ):

        def ask(args=(), **question):
            print(json.dumps({"args": args, **question}), file=oracle.stdin, flush=True)
            line = oracle.stdout.readline()
            assert line, log.read_text()
            return json.loads(line)

        yield ask


@pytest.fixture
def resolve(ask):
    def resolve(planned):
        if planned.run.backend.version == "0.4.1":
            return resolved(composed_quickly("0.4.1", planned.command.args))
        verdict = ask(planned.command.args)
        assert "refused" not in verdict, f"{planned.overrides}\n{verdict['refused']}"
        return verdict["resolved"]

    return resolve


def accepted(*overrides):
    planned = plan(*overrides)
    return None if planned.is_refused(launching=False) else planned.runs[0].job


def test_the_dataclass_fields_that_are_read_from_source_are_those_that_python_finds(ask):
    table = BACKEND.versions[0].table()
    found = ask(job(*QWEN).command.args)["resolved"]
    built = {name.removesuffix("._target_"): target for name, target in found.items() if name.endswith("._target_")}
    closed = {section: target for section, target in built.items() if table.entries.get(section, [""])[0] == "closed"}
    assert len(closed) > 20
    for section, target in closed.items():
        inside = (name.removeprefix(f"{section}.") for name in table.entries if name.startswith(f"{section}."))
        assert {name.partition(".")[0] for name in inside} >= set(ask(fields=target)["answer"]), section


@pytest.mark.slow
def test_deep_asks_verl_itself():
    install = [
        f"backend.python={sys.executable}",
        "native.verl.actor_rollout_ref.actor.optim.override_optimizer_config.nesterov=null,true",
    ]
    install += [f"backend.variables.{name}={format_value(value)}" for name, value in variables("0.9.1").items()]
    good, bad = plan(*QWEN, *install, multirun=True, deep=True).runs
    assert not [found for found in good.findings if found.level == "error" or found.code == "deep-not-run"]
    (refusal,) = (found for found in bad.findings if found.level == "error")
    assert (refusal.code, "'nesterov'" in refusal.message) == ("refused-by-framework", True)


def test_deep_leaves_a_forks_keys_to_the_fork(ask):
    args = [*job(*QWEN).command.args, f"++{ACTOR}.kl_reward_loss_coef=0.001"]
    assert ask(inspect=["parse", {"entrypoint": "fork.main", "args": args}]) == {"answer": None}


def test_the_oracle_does_refuse_a_forks_key(ask):
    verdict = ask([*job(*QWEN).command.args, f"+{ACTOR}.kl_reward_loss_coef=0.001"])
    assert "kl_reward_loss_coef" in verdict["refused"]


@pytest.mark.parametrize("version", VERSIONS)
def test_shipped_models_and_algorithms(resolve, samples, version):
    pairs = list(itertools.product(Catalog().options("model"), ALGORITHMS))
    random.Random(0).shuffle(pairs)
    common = ("backend=verl", f"backend.version={version}", "env=gsm8k", "hardware=4x8h100")
    jobs = filter(None, (accepted(f"model={model}", f"algorithm={name}", *common) for model, name in pairs))
    jobs = list(itertools.islice(jobs, samples(6, None)))
    assert len(jobs) >= 6
    for planned in jobs:
        assert_as_intended(planned, resolve(planned))


CHOICES = {
    "algorithm": ALGORITHMS,
    "hardware": ["1x8h100", "2x8h100", "6x8h100"],
    "backend.engine": ["fsdp", "megatron"],
    "model.parallel.tensor": [2, 3, 4],
    "model.parallel.pipeline": [2, 5],
    "model.parallel.context": [2, 4],
    "model.lora.rank": [8, 1024],
    "model.lora.alpha": [4, 32],
    "model.recompute": [True],
    "model.tokenizer": ["org/other"],
    "algorithm.group_size": [2, 5, 24],
    "algorithm.prompts_per_step": [6, 48, 96],
    "algorithm.minibatches": [1, 2, 3],
    "algorithm.passes": [2],
    "algorithm.clamp_eps_upper": [0.28],
    "algorithm.dual_clip": [10],
    "algorithm.kl_beta": [1e-5, 0.04],
    "algorithm.kl_estimator": ["k1", "k2"],
    "algorithm.entropy_bonus": [0.001],
    "algorithm.tis_cap": [2],
    "algorithm.overlong_fraction": [0.25],
    "algorithm.overlong_penalty": [0.5],
    "rollout.temperature": [0.6],
    "rollout.top_p": [0.9],
    "rollout.max_response_tokens": [300, 30000],
    "rollout.max_total_tokens": [800, 50000],
    "rollout.eval_temperature": [0.7],
    "rollout.eval_top_p": [0.7],
    "rollout.eval_samples": [4],
    "rollout.engine": ["vllm", "sglang"],
    "rollout.engine_gpus": [2, 3, 8],
    "rollout.engine_memory_fraction": [0.8],
    "optim.lr": [3e-7],
    "optim.schedule": ["linear", "cosine"],
    "optim.warmup_steps": [7, 400],
    "optim.weight_decay": [0.1],
    "optim.grad_clip": [None, 0.5],
    "optim.adam_beta1": [0.8],
    "optim.adam_beta2": [0.95],
    "optim.adam_eps": [1e-15],
    "optim.micro_batch_size": [1, 2, 3],
    "optim.micro_batch_tokens": [1000, 40000],
    "optim.offload": [True],
    "env.shuffle": [False],
    "run.seed": [7],
    "run.epochs": [3],
    "run.save_every": [None, 7],
    "run.eval_every": [None, 3],
    "run.keep_checkpoints": [None, 3],
}
ASYNC = ["rollout.asynchronous=true", "rollout.partial=true"]
TURNS = ["rollout.max_turns=3", "rollout.engine=sglang", f"native.verl.{ROLLOUT}.multi_turn.tool_config_path=/t.yaml"]
MODES = [[], [], [], TURNS, ASYNC, [*ASYNC, "rollout.separate_gpus=4"], [*ASYNC, "rollout.separate_gpus=8"]]


def random_job(rng, version):
    """Random settings, less those that rlrun objects to; None if that does not settle it."""
    drawn = [f"{key}={format_value(rng.choice(CHOICES[key]))}" for key in rng.sample(list(CHOICES), 14)] + rng.choice(
        MODES
    )
    while True:
        planned = plan(*QWEN, f"backend.version={version}", *drawn)
        blamed = {key for finding in planned.all_findings() if finding.level == "error" for key in finding.keys}
        if not blamed:
            return planned.runs[0].job
        kept = [override for override in drawn if override.partition("=")[0] not in blamed]
        if kept == drawn:
            return None
        drawn = kept


RISKY = [
    *(f"{ROLLOUT}.{name}={size}" for name in ("data_parallel_size", "expert_parallel_size") for size in (2, 3, 8)),
    *(f"{ROLLOUT}.{text}" for text in ("pipeline_model_parallel_size=2", "mode=sync", "log_prob_micro_batch_size=8")),
    *(f"{ACTOR}.strategy={name}" for name in ("fsdp2", "fsdp3", "megatron")),
    *(f"{ACTOR}.megatron.{text}" for text in ("dtype=float32", "dynamic_context_parallel=true", "grad_offload=true")),
    *(f"{MODEL}.use_remove_padding=false", "critic.enable=true", "reward.reward_manager.name=prime"),
]


def random_native_key(rng, version):
    """One that is known to be risky, or any of verl's with any value, and now and then a slip of the finger."""
    if rng.random() < 0.4:
        return rng.choice(RISKY)
    table = choose(BACKEND.versions, version).table(rng.choice(["fsdp", "megatron"]) if version == "0.9.1" else "fsdp")
    name = rng.choice([name for name in table.names if name.startswith("actor_rollout_ref") and "profiler" not in name])
    usual = {"bool": [True, False], "int": [1, 2, 4096], "float": [0.5]}.get(table.find(name).types[0])
    value = rng.choice(usual if usual and rng.random() < 0.8 else [0, -1, 2.5, "abc", True, ["x"]])
    return f"{name[:-1] if rng.random() < 0.1 else name}={format_value(value)}"


@functools.cache
def legacy_validator():
    """0.4.1's own check, cut out of a module that cannot be imported here."""
    tree = ast.parse((RIG / "0.4.1/verl/trainer/ppo/ray_trainer.py").read_text())
    (method,) = (node for node in ast.walk(tree) if getattr(node, "name", None) == "_validate_config")
    names = {"AdvantageEstimator": SimpleNamespace(GRPO="grpo")}
    exec(ast.unparse(method), names)
    return names["_validate_config"]


def legacy_verdict(args):
    try:
        config = composed_quickly("0.4.1", args)
        uses_reference = config.algorithm.use_kl_in_reward or config.actor_rollout_ref.actor.use_kl_loss
        has_critic = config.algorithm.adv_estimator == "gae"
        legacy_validator()(SimpleNamespace(config=config, use_reference_policy=uses_reference, use_critic=has_critic))
    except Exception as problem:
        return {"refused": repr(problem)}
    return {}


@pytest.mark.usefixtures("presets_are_read_once")
def test_verl_refuses_no_run_that_rlrun_accepts(ask, samples):
    rng, total = random.Random(7), samples(50, 1000)
    passed, caught_by_both, missed = 0, 0, {}
    for _ in range(total):
        version = rng.choices(VERSIONS, [4, 1])[0]
        drawn = [f"{key}={format_value(rng.choice(CHOICES[key]))}" for key in rng.sample(list(CHOICES), 3)]
        drawn += [f"native.verl.{random_native_key(rng, version)}" for _ in range(rng.randrange(3))]
        planned = plan(*QWEN, f"backend.version={version}", *rng.choice([[], rng.choice(MODES)]), *drawn)
        judge = ask if version == "0.9.1" else legacy_verdict
        if not planned.is_refused(launching=False):
            passed += 1
            if reason := judge(planned.runs[0].job.command.args).get("refused"):
                missed[" ".join(drawn)] = reason[-300:]
        elif planned.runs and caught_by_both < 3:  # The validator is seen to refuse, too.
            caught_by_both += "refused" in judge(planned.runs[0].job.command.args)
    print(f"{passed} of {total} accepted")
    assert not missed, "\n".join(f"{run}: {reason}" for run, reason in missed.items())
    assert (0.25 < passed / total < 0.75, caught_by_both) == (True, 3), passed


@pytest.mark.usefixtures("presets_are_read_once")
@pytest.mark.parametrize("version", VERSIONS)
def test_random_runs_that_rlrun_accepts(resolve, samples, version):
    rng = random.Random(0)
    jobs = filter(None, (random_job(rng, version) for _ in itertools.count()))
    for planned in itertools.islice(jobs, samples(15, 200)):
        assert_as_intended(planned, resolve(planned))


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=qwen3_30b_a3b", "hardware=4x8h100", "model.parallel.expert=8", "model.parallel.tensor=2"],
        ["hardware=4x8h100", *ASYNC, "rollout.separate_gpus=16", "optim.warmup_steps=5", "algorithm.kl_beta=0.01"],
        ["backend.checkout=/src/verl", "native.verl.ray_kwargs.ray_init.address=auto"],
    ],
    ids=["experts", "separate", "checkout"],
)
def test_rare_layouts(resolve, overrides):
    planned = job(*QWEN, *overrides)
    assert_as_intended(planned, resolve(planned))


@pytest.mark.parametrize("engine", ["fsdp", "megatron"])
def test_an_evaluation_has_a_schedule_that_verl_can_build(resolve, engine):
    found = resolve(
        job(*QWEN, f"backend.engine={engine}", "run.steps=0", "run.eval_every=null", "optim.warmup_steps=5")
    )
    assert found["trainer.val_only"] is found["trainer.val_before_train"] is True
    assert found["trainer.total_training_steps"] > found[f"{ACTOR}.optim.lr_warmup_steps"]


@pytest.mark.parametrize("version", VERSIONS)
def test_awkward_text_arrives_unchanged(version):
    # What is typed, in rlrun's own interpolation grammar, and what it means.
    texts = {AWKWARD: AWKWARD, r"\${a.b} $c": "${a.b} $c", r"x\\\${y}\z\\": r"x\${y}\z\\", "1e3": "1e3", "null": "null"}
    path = f"/{AWKWARD} ${{x}}"
    typed_path = format_value(path.replace("${", r"\${"))
    native = [
        f"native.verl.data.apply_chat_template_kwargs.text{index}={format_value(typed)}"
        for index, typed in enumerate(texts)
    ]
    native.append(f"native.verl.data.apply_chat_template_kwargs.texts={format_value(list(texts))}")
    paths = [f"{key}={typed_path}" for key in ("model.path", "env.train_data", "run.root")]
    planned = job(*QWEN, f"backend.version={version}", *paths, *native)
    config = composed(version, planned.command.args)
    found = resolved(config)
    assert found == resolved(composed_quickly(version, planned.command.args))
    assert found[f"{MODEL}.path"] == found["data.train_files"] == path
    assert found["trainer.default_local_dir"].startswith(f"{path}/")
    *singly, together = (value for name, value in found.items() if name.startswith("data.apply_chat_template_kwargs"))
    assert singly == together == list(texts.values())
    # What rlrun warns of: verl's trainer resolves the config in place, which uses up the escape.
    with pytest.raises(InterpolationKeyError):
        resolved(OmegaConf.resolve(config) or config)


def test_travelplanner_adds_nothing_but_what_the_script_got_by_default():
    script = json.loads(Path(__file__).with_name("travelplanner.json").read_text())
    planned = job("experiment=travelplanner", *script["site"])
    ours, theirs = resolved(composed("0.4.1", planned.command.args)), resolved(composed("0.4.1", script["args"]))
    assert {key for key in ours.keys() | theirs.keys() if ours[key] != theirs[key]} == {
        "trainer.default_local_dir",
        f"{ACTOR}.ppo_micro_batch_size_per_gpu",
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu",
        f"{REF}.log_prob_micro_batch_size_per_gpu",
    }
    assert_as_intended(planned, resolved(composed("0.4.1", planned.command.args)))


@pytest.mark.parametrize(
    "overrides",
    [
        *(f"algorithm={name}" for name in ALGORITHMS if name != "ppo"),
        "algorithm=reinforce_pp algorithm.kl_reward_beta=0.3 algorithm.group_size=3",
        "algorithm.dual_clip=1.5 algorithm.clamp_eps_lower=0.1",
        "algorithm.kl_beta=0.3 algorithm.kl_estimator=k1",
        "algorithm.kl_beta=0.3 algorithm.kl_estimator=k2 algorithm.loss_aggregation=sequence_mean",
        "algorithm.kl_beta=0.3 algorithm.kl_estimator=k3 algorithm.kl_reward_beta=0.05",
        "algorithm.entropy_bonus=0.1 algorithm.loss_aggregation=constant algorithm.loss_divisor=12.5",
        "algorithm.tis_cap=1.3",
        "algorithm=gspo algorithm.tis_cap=2 algorithm.kl_beta=0.1 backend.engine=megatron",
        "algorithm.overlong_fraction=0.5 algorithm.overlong_penalty=0.7",
    ],
)
def test_verl_computes_what_the_embedded_trainer_does(ask, samples, overrides):
    planned = job(*QWEN, "rollout.max_response_tokens=20", *overrides.split())
    for seed in range(samples(1, 2)):
        batch = parity.random_batch(planned.run, seed)
        verdict = ask(planned.command.args, batch=batch)
        assert "refused" not in verdict, verdict["refused"]
        for name, expected in parity.embedded_result(planned.run, batch).items():
            # A mean over many tokens has small gradients, which an absolute tolerance would let through.
            scale = min(1, max(map(abs, expected))) if name == "gradients" else 1
            assert verdict[name] == pytest.approx(expected, rel=1e-5, abs=1e-5 * scale), name
