"""rlrun's arguments before the real verl: it must accept them, resolve them as intended, and compute the same."""

import ast
import functools
import itertools
import json
import math
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError

from rlrun.backends import verl as package
from rlrun.backends.base import Facts
from rlrun.backends.native.table import format_entries
from rlrun.backends.native.version import choose
from rlrun.backends.verl.backend import BACKEND
from rlrun.backends.verl.versions import V0_4_1
from rlrun.config.catalog import Catalog
from rlrun.config.overrides import format_value
from rlrun.probe.installs import Installed
from tests import parity
from tests.helpers import (
    AWKWARD,
    RIGS,
    findings,
    fixed,
    job,
    plan,
    require_rig,
    the_error,
    write,
    write_site,
)
from tests.rigs.verl_config import (
    RIG,
    VERSIONS,
    composed,
    composed_quickly,
    described,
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


def meaning(found, version):
    """The Run that a resolved config amounts to, read as verl's source reads it."""
    is_old, on_megatron = version == "0.4.1", found[f"{ACTOR}.strategy"] == "megatron"
    engine = f"{ACTOR}.megatron" if on_megatron else f"{ACTOR}.fsdp_config"
    mode = found.get("trainer.v1.trainer_mode", "sync")
    ticks = found["trainer.v1.separate_async.parameter_sync_step"] if mode == "separate_async" else 1
    is_dynamic = found[f"{ACTOR}.use_dynamic_bsz"]
    kwargs = "reward_model.reward_kwargs" if is_old else "reward.reward_kwargs"
    is_dapo = found["reward_model.reward_manager" if is_old else "reward.reward_manager.name"] == "dapo"
    clip = found[f"{ACTOR}.grad_clip" if is_old else f"{ACTOR}.optim.clip_grad"]
    values = {
        "algorithm.prompts_per_step": found["data.train_batch_size"],
        "algorithm.group_size": found[f"{ROLLOUT}.n"],
        "algorithm.minibatches": found["data.train_batch_size"] / found[f"{ACTOR}.ppo_mini_batch_size"],
        "algorithm.passes": found[f"{ACTOR}.ppo_epochs"],
        "algorithm.policy_loss": found[f"{ACTOR}.policy_loss.loss_mode"].replace("vanilla", "ppo"),
        "algorithm.clamp_eps_lower": found[f"{ACTOR}.clip_ratio_low"],
        "algorithm.clamp_eps_upper": found[f"{ACTOR}.clip_ratio_high"],
        "algorithm.kl_beta": found[f"{ACTOR}.use_kl_loss"] * found[f"{ACTOR}.kl_loss_coef"],
        "algorithm.kl_reward_beta": found["algorithm.use_kl_in_reward"] * found["algorithm.kl_ctrl.kl_coef"],
        "algorithm.entropy_bonus": found[f"{ACTOR}.entropy_coeff"],
        "algorithm.baseline": {"grpo": "group_mean", "rloo": "leave_one_out"}[found["algorithm.adv_estimator"]],
        "algorithm.normalize_by_std": found["algorithm.adv_estimator"] == "grpo"
        and found["algorithm.norm_adv_by_std_in_grpo"],
        "algorithm.dynamic_sampling": found.get("algorithm.filter_groups.enable", False),
        "overlong_buffer_tokens": is_dapo and found[f"{kwargs}.overlong_buffer_cfg.len"],
        "rollout.temperature": found[f"{ROLLOUT}.temperature"],
        "rollout.top_p": found[f"{ROLLOUT}.top_p"],
        "rollout.eval_temperature": found[f"{ROLLOUT}.val_kwargs.temperature"]
        * (not is_old or found[f"{ROLLOUT}.val_kwargs.do_sample"]),
        "rollout.eval_top_p": found[f"{ROLLOUT}.val_kwargs.top_p"],
        "rollout.eval_samples": found[f"{ROLLOUT}.val_kwargs.n"],
        "rollout.max_prompt_tokens": found["data.filter_overlong_prompts"] and found[f"{ROLLOUT}.prompt_length"],
        "rollout.max_turns": found[f"{ROLLOUT}.multi_turn.max_assistant_turns"] or 1,
        "rollout.engine_gpus": found[f"{ROLLOUT}.tensor_model_parallel_size"],
        "rollout.separate_gpus": found.get(f"{ROLLOUT}.nnodes", 0) * found.get(f"{ROLLOUT}.n_gpus_per_node", 0),
        "rollout.asynchronous": mode != "sync",
        "rollout.partial": mode != "sync",
        "optim.lr": found[f"{ACTOR}.optim.lr"],
        "optim.warmup_steps": max(found[f"{ACTOR}.optim.lr_warmup_steps"], 0) / ticks,
        "optim.weight_decay": found[f"{ACTOR}.optim.weight_decay"],
        "optim.grad_clip": None if clip == (0 if on_megatron else math.inf) else clip,
        "optim.micro_batch_size": None if is_dynamic else found[f"{ACTOR}.ppo_micro_batch_size_per_gpu"],
        "optim.offload": found[f"{engine}.optimizer_offload"],
        "model.lora.rank": found[f"{MODEL}.lora.rank" if on_megatron else f"{MODEL}.lora_rank"],
        "model.tokenizer": found.get(f"{MODEL}.tokenizer_path"),
        "training_engine": found[f"{ACTOR}.strategy"],
        "training_gpus": found["trainer.nnodes"] * found["trainer.n_gpus_per_node"],
        "env.shuffle": found["data.shuffle"],
        "run.steps": found["trainer.total_training_steps"],
        "run.eval_every": max(found["trainer.test_freq"], 0) or None,
        "run.keep_checkpoints": found["trainer.max_actor_ckpt_to_keep"],
    }
    if values["algorithm.policy_loss"] == "ppo":
        values["algorithm.dual_clip"] = None if (c := found[f"{ACTOR}.clip_ratio_c"]) == math.inf else c
    if values["algorithm.kl_beta"]:
        values["algorithm.kl_estimator"] = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}[found[f"{ACTOR}.kl_loss_type"]]
    if is_dapo:
        values["algorithm.overlong_penalty"] = found[f"{kwargs}.overlong_buffer_cfg.penalty_factor"]
    if values["model.lora.rank"]:
        values["model.lora.alpha"] = found[f"{MODEL}.lora.alpha" if on_megatron else f"{MODEL}.lora_alpha"]
    if values["env.shuffle"]:
        values["run.seed"] = found["data.seed"]
    return values | (megatron_meaning(found) if on_megatron else fsdp_meaning(found, is_old))


def megatron_meaning(found):
    sizes = {"tensor": "tensor_model", "pipeline": "pipeline_model", "context": "context", "expert": "expert_model"}
    adam = ("adam_beta1", "adam_beta2", "adam_eps")
    return {
        **{f"model.parallel.{key}": found[f"{REF}.megatron.{name}_parallel_size"] for key, name in sizes.items()},
        **{f"optim.{name}": found[f"{ACTOR}.optim.override_optimizer_config.{name}"] for name in adam},
        "optim.schedule": found[f"{ACTOR}.optim.lr_decay_style"],
        "model.recompute": found[f"{ACTOR}.megatron.override_transformer_config.recompute_granularity"] == "full",
        "run.seed": found[f"{ACTOR}.megatron.seed"],
    }


def fsdp_meaning(found, is_old):
    ulysses = "ulysses_sequence_parallel_size" if is_old else "fsdp_config.ulysses_sequence_parallel_size"
    assert found[f"{REF}.{ulysses}"] == found[f"{ACTOR}.{ulysses}"]
    return {
        **dict.fromkeys(["model.parallel.tensor", "model.parallel.pipeline", "model.parallel.expert"], 1),
        "model.parallel.context": found[f"{ACTOR}.{ulysses}"],
        **dict(zip(["optim.adam_beta1", "optim.adam_beta2"], found[f"{ACTOR}.optim.betas"], strict=True)),
        "optim.adam_eps": found.get(f"{ACTOR}.optim.override_optimizer_config.eps", 1e-8),
        "optim.schedule": found[f"{ACTOR}.optim.{'warmup_style' if is_old else 'lr_scheduler_type'}"],
        "model.recompute": found[f"{MODEL}.enable_gradient_checkpointing"],
    }


def assert_as_intended(planned, found):
    run, rollout = planned.run, planned.run.rollout
    values = meaning(found, run.backend.version)
    assert values == {key: run.value(key) for key in values}, planned.overrides
    longest = rollout.max_prompt_tokens + rollout.max_response_tokens * rollout.max_turns
    longest = min(longest, rollout.max_total_tokens or longest)
    assert found[f"{ROLLOUT}.prompt_length"] + found[f"{ROLLOUT}.response_length"] == longest
    if found[f"{ROLLOUT}.log_prob_use_dynamic_bsz"]:
        budget = found[f"{ROLLOUT}.log_prob_max_token_len_per_gpu"]
        assert budget * run.model.parallel.context >= longest
        assert run.optim.micro_batch_tokens in (None, budget)
    assert found[f"{ROLLOUT}.name"] == (rollout.engine or "vllm")
    assert found[f"{ROLLOUT}.gpu_memory_utilization"] == (rollout.engine_memory_fraction or 0.5)
    assert found["trainer.total_epochs"] == (run.run.epochs or run.run.steps)
    assert found["trainer.save_freq"] >= 1
    assert run.run.save_every in (None, found["trainer.save_freq"])
    assert found["trainer.default_local_dir"] == str(planned.directory / "checkpoints")
    loggers = ["console"] if planned.run.backend.version == "0.4.1" else ["console", "file"]
    assert (found["trainer.resume_mode"], found["trainer.logger"]) == ("auto", loggers)


def accepted(*overrides):
    planned = plan(*overrides)
    return None if planned.is_refused(launching=False) else planned.runs[0].job


@pytest.mark.parametrize("version", VERSIONS)
def test_the_recorded_keys_are_verls(ask, version):
    install = ask(inspect=["describe", {}])["answer"] if version == "0.9.1" else described(version)
    recorded = {file.name: file.read_text() for file in Path(package.__file__).with_name("keys").glob(f"{version}-*")}
    assert recorded == {f"{version}-{engine}.txt": format_entries(table) for engine, table in install["tables"].items()}
    assert install["version"] == version


def test_doctor_reads_a_forks_keys_for_later_plans(rlrun):
    fork = shutil.copytree(RIG / "0.4.1" / "verl" / "trainer" / "config", "fork/verl/trainer/config")
    write("fork/verl/__init__.py", "")
    write("fork/verl/trainer/main_ppo.py", "")
    write("fork/verl/version/version", "0.4.1.dev0")
    config = Path(fork, "ppo_trainer.yaml")
    config.write_text(config.read_text() + "\ncurriculum:\n  stages: 3\n")
    install = {"python": sys.executable, "checkout": os.path.abspath("fork")}
    write_site(json.dumps({"backends": {"verl": {"versions": {"0.4.1": install}}}}))
    forks_key = (*QWEN, "backend.version=0.4.1", "native.verl.curriculum.stages=4")
    assert "rlrun doctor" in findings(*forks_key, code="unknown-key")[0].message
    before = job(*forks_key).id

    assert "0.4.1.dev0" in rlrun("doctor", "verl").out
    assert (findings(*forks_key, code="unknown-key"), job(*forks_key).id) == ([], before)
    assert "your verl 0.4.1.dev0" in fixed("unknown-key", *forks_key, "native.verl.curriculum.stage=4").message
    assert the_error(*forks_key, "native.verl.curriculum.stages=many").code == "bad-value"


def test_an_install_of_another_version_is_refused(ask):
    installed = Installed("0.4.1", {"fsdp": V0_4_1.table().entries})
    (found,) = (
        one for one in BACKEND.check(job(*QWEN).run, Facts(1, None, {}, installed=installed)) if one.level == "error"
    )
    assert (found.code, list(found.fix)) == ("other-dialect", ["backend.version=0.4.1"])
    assert "refused" in ask(
        job(*QWEN, "backend.version=0.4.1", f"native.verl.{ROLLOUT}.use_fire_sampling=true").command.args
    )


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
        legacy_validator()(SimpleNamespace(config=config, use_reference_policy=uses_reference, use_critic=False))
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
    assert ours.pop(f"{ACTOR}.optim.betas") == [0.9, 0.999]  # The worker's fallback for this key.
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
        *(f"algorithm={name}" for name in ALGORITHMS),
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
