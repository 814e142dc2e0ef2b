"""What SkyRL's own parser and validator make of rlrun's arguments."""

import json
import random

import pytest

from rlrun.config.overrides import format_value
from rlrun.plan.planner import open_catalog
from tests.helpers import AWKWARD, ROOT, job, plan
from tests.rigs.skyrl_client import accepted, ask, resolved

pytestmark = pytest.mark.heavy

SKYRL = ("backend=skyrl", "model=qwen3_4b", "env=gsm8k", "hardware=1x8h100")
CURRENT, LEGACY = "0.4.0", "0.3.1"
VERSIONS = {CURRENT: (), LEGACY: ("backend.version=0.3.1", "run.epochs=2")}
each_version = pytest.mark.parametrize("version", VERSIONS)


def section(config, prefix):
    return {key.removeprefix(f"{prefix}."): value for key, value in config.items() if key.startswith(f"{prefix}.")}


def read_algorithm(config, is_old):
    """SkyRL's config read back as a Run's algorithm, from its source and without rlrun's tables."""
    native = section(config, "trainer.algorithm")
    loss, eps = native["policy_loss_type"], "cispo.cispo_eps" if native["policy_loss_type"] == "cispo" else "eps"
    if is_old:
        tis_cap = native["tis_imp_ratio_cap"] if native["use_tis"] else None
    else:
        is_on = native["off_policy_correction.tis_ratio_type"] == "token"
        tis_cap = native["off_policy_correction.token_tis_ratio_clip_high"] if is_on else None
    baselines = {"grpo": "group_mean", "rloo": "leave_one_out", "reinforce++": "batch_mean", "gae": "critic"}
    baseline = baselines[native["advantage_estimator"]]
    assert bool(config["trainer.critic.model.path"]) == (baseline == "critic")
    read = {
        "policy_loss": {"regular": "ppo", "dual_clip": "ppo"}.get(loss, loss),
        "clamp_eps_lower": native[f"{eps}_clip_low"],
        "clamp_eps_upper": native[f"{eps}_clip_high"],
        "dual_clip": native["clip_ratio_c"] if loss == "dual_clip" else None,
        "group_size": config["generator.n_samples_per_prompt"],
        "prompts_per_step": config["trainer.train_batch_size"],
        "minibatches": config["trainer.train_batch_size"] / config["trainer.policy_mini_batch_size"],
        "passes": config["trainer.update_epochs_per_batch"],
        "kl_beta": native["kl_loss_coef"] * native["use_kl_loss"],
        "kl_reward_beta": native["kl_loss_coef"] * native["use_kl_in_reward"],
        "entropy_bonus": native["entropy_loss_coef"] * native["use_entropy_loss"],
        "tis_cap": tis_cap,
        "dynamic_sampling": native["dynamic_sampling.type"] == "filter",
        "baseline": baseline,
        "normalize_by_std": native["grpo_norm_by_std"] if baseline == "group_mean" else baseline != "leave_one_out",
        "loss_aggregation": native["loss_reduction"].replace("seq_mean_token_sum_norm", "constant"),
    }
    if native["use_kl_loss"]:
        read["kl_estimator"] = native["kl_estimator_type"]
    if read["loss_aggregation"] == "constant" and not is_old:
        read["loss_divisor"] = native["max_seq_len"]
    assert not native["use_kl_in_reward"] or (native["kl_estimator_type"], native["kl_ctrl.type"]) == ("k1", "fixed")
    return read


def read_optim(config, is_old):
    native = section(config, "trainer.policy.optimizer_config")
    megatron = section(config, "trainer.policy.megatron_config.optimizer_config_kwargs")
    updates = config["trainer.train_batch_size"] / config["trainer.policy_mini_batch_size"]
    read = {
        "lr": native["lr"],
        "schedule": native["scheduler"].removesuffix("_with_warmup"),
        "warmup_steps": native["num_warmup_steps"] / (updates * config["trainer.update_epochs_per_batch"]),
        "weight_decay": native["weight_decay"],
        "grad_clip": native["max_grad_norm"] or None,
        "adam_beta1": native["adam_betas"][0],
        "adam_beta2": native["adam_betas"][1],
        "adam_eps": 1e-8,
        "offload": config["trainer.policy.fsdp_config.cpu_offload"],
        "micro_batch_tokens": max(0, config.get("trainer.max_tokens_per_microbatch", 0)) or None,
    }
    if config["trainer.strategy"] == "megatron":
        read["offload"] = megatron["optimizer_cpu_offload"] and megatron["optimizer_offload_fraction"] == 1
        read |= {name: megatron[name] for name in ("adam_eps", *["adam_beta1", "adam_beta2"] * is_old)}
    return read


def assert_sampling(run, config):
    rollout, training = run.rollout, section(config, "generator.sampling_params")
    assert (training["temperature"], training["top_p"]) == (rollout.temperature, rollout.top_p)
    assert config.get("trainer.algorithm.temperature", rollout.temperature) == rollout.temperature
    assert training["logprobs"] is not None or not run.algorithm.tis_cap
    assert config["trainer.max_prompt_length"] == rollout.max_prompt_tokens
    assert training["max_generate_length"] == rollout.max_response_tokens
    assert config["generator.max_turns"] == rollout.max_turns
    if rollout.max_turns > 1:
        assert config["generator.max_input_length"] + training["max_generate_length"] == rollout.max_total_tokens
    assert max(0, config["trainer.eval_interval"]) == (run.run.eval_every or 0)
    if run.run.eval_every:
        evaluation = section(config, "generator.eval_sampling_params")
        assert (evaluation["temperature"], evaluation["top_p"]) == (rollout.eval_temperature, rollout.eval_top_p)
        assert evaluation["max_generate_length"] == rollout.max_response_tokens
        assert config["generator.eval_n_samples_per_prompt"] == rollout.eval_samples


def assert_layout(run, config, is_old):
    rollout, parallel = run.rollout, run.model.parallel
    names = ("backend", "num_engines", "tensor_parallel_size", "gpu_memory_utilization")
    old_names = ("backend", "num_inference_engines", "inference_engine_tensor_parallel_size", "gpu_memory_utilization")
    native = section(config, "generator" if is_old else "generator.inference_engine")
    engine, engines, size, memory = (native[name] for name in (old_names if is_old else names))
    assert (engine, size) == (rollout.engine or "vllm", rollout.engine_gpus)
    assert memory == (rollout.engine_memory_fraction or 0.8)
    assert engines * size == (rollout.separate_gpus or run.hardware.gpus)
    assert config["trainer.placement.colocate_all"] == (rollout.separate_gpus == 0)
    fsdp2 = "fsdp2" if run.backend.version in (LEGACY, "0.2.0") else "fsdp"
    assert config["trainer.strategy"] == {"fsdp": fsdp2}.get(run.training_engine, "megatron")
    for role in ["policy", "ref"] if run.algorithm.uses_reference else ["policy"]:
        nodes, per_node = (config[f"trainer.placement.{role}_num_{what}"] for what in ("nodes", "gpus_per_node"))
        assert nodes * per_node == run.hardware.gpus - rollout.separate_gpus
        assert per_node <= run.hardware.gpus_per_node
        own = section(config, f"trainer.{role}")
        assert own["model.path"] == config["trainer.policy.model.path"]
        kinds = ("tensor_model", "pipeline_model", "context", "expert_model")
        sizes = [own[f"megatron_config.{kind}_parallel_size"] for kind in kinds]
        sizes[2] *= own["sequence_parallel_size"]
        assert sizes == [parallel.tensor, parallel.pipeline, parallel.context, parallel.expert]


def assert_resolves_as_meant(planned):
    run, config, is_old = planned.run, resolved(planned), planned.run.backend.version == LEGACY
    is_early = is_old or run.backend.version == "0.2.0"
    for part, read in ((run.algorithm, read_algorithm(config, is_old)), (run.optim, read_optim(config, is_early))):
        assert read == {name: getattr(part, name) for name in read}
    assert_sampling(run, config)
    assert_layout(run, config, is_old)
    trainer = section(config, "trainer")
    assert trainer["micro_train_batch_size_per_gpu"] == (run.optim.micro_batch_size or 1)
    assert trainer["policy.model.lora.rank"] == run.model.lora.rank
    assert trainer["policy.model.lora.alpha"] == run.model.lora.alpha or not run.model.lora.rank
    assert (trainer["gradient_checkpointing"], trainer["seed"]) == (run.model.recompute, run.run.seed)
    assert trainer["epochs"] == (run.run.epochs or run.run.steps)
    assert is_early or trainer["max_training_steps"] == (planned.facts.steps or None)
    assert trainer["max_ckpts_to_keep"] == -1  # rlrun removes the old ones.


def valid_jobs(*overrides):
    runs = plan(*overrides, multirun=True).runs
    return [run.job for run in runs if not any(finding.level == "error" for finding in run.findings)]


@each_version
def test_every_model_and_algorithm_resolves_as_meant(version, samples):
    catalog = open_catalog()
    models, algorithms = catalog.options("model"), catalog.options("algorithm")
    # Hydra is slow, so the quick test gives the old version each model with one algorithm.
    every = version == CURRENT or samples(False, True)
    jobs = [
        planned
        for index, model in enumerate(models)
        for planned in valid_jobs(
            f"model={model}",
            f"algorithm={','.join(algorithms) if every else algorithms[index % len(algorithms)]}",
            *("backend=skyrl", "env=gsm8k", "hardware=4x8h100", *VERSIONS[version]),
        )
    ]
    assert {planned.run.algorithm.name for planned in jobs} == {*algorithms}
    assert {planned.run.model.name for planned in jobs} >= {*models} - {"hf", "tiny", "nemotron5_56b"}
    for planned in jobs:
        assert_resolves_as_meant(planned)


# One entry is drawn from each row. Keys that exclude one another share a row, so that most draws are valid.
CHOICES = [
    [
        *(f"algorithm={name}" for name in ("gspo", "cispo", "dr_grpo", "rloo", "ppo", "reinforce_pp")),
        "algorithm.dual_clip=2.5 algorithm.tis_cap=3",
        "algorithm.clamp_eps_lower=0.1 algorithm.clamp_eps_upper=0.35 algorithm.kl_reward_beta=1e-5",
    ],
    ["", "algorithm.entropy_bonus=0.003"],
    [f"algorithm.prompts_per_step={n}" for n in (48, 96, 384)],
    ["algorithm.group_size=6", "algorithm.group_size=8", "algorithm.group_size=16 algorithm.dynamic_sampling=true"],
    ["", "algorithm.minibatches=3", "algorithm.minibatches=2 algorithm.passes=3", "algorithm.minibatches=1"],
    ["", "rollout.temperature=0.7 rollout.top_p=0.9", "rollout.max_turns=3 rollout.max_total_tokens=9000"],
    ["", "rollout.max_prompt_tokens=300 rollout.max_response_tokens=3000"],
    ["", "run.eval_every=null", "rollout.eval_temperature=0.6 rollout.eval_top_p=0.7 rollout.eval_samples=4"],
    ["", "rollout.engine=vllm rollout.engine_gpus=2", "rollout.engine_memory_fraction=0.4"],
    ["", "hardware.nodes=2", "rollout.separate_gpus=4", "hardware.nodes=3 rollout.separate_gpus=8"],
    [
        "",
        "optim.schedule=cosine algorithm.minibatches=1 algorithm.passes=1",
        "optim.schedule=linear",
        "model.parallel.context=2",
        "model.parallel.tensor=2 model.parallel.pipeline=2",
        "backend.engine=megatron model.parallel.context=2 optim.adam_eps=1e-15",
        "model=qwen3_30b_a3b model.parallel.expert=4",
    ],
    ["", "optim.warmup_steps=3"],
    ["", "optim.lr=3e-7 optim.weight_decay=0.1 optim.grad_clip=null", "optim.adam_beta1=0.8 optim.adam_beta2=0.95"],
    ["", "optim.offload=true", "optim.micro_batch_size=2"],
    ["", "model.lora.rank=16 model.lora.alpha=32", "model.recompute=true", "model.recompute=false"],
    ["", "run.seed=7 run.keep_checkpoints=null", "run.epochs=3"],
]
OWN_CHOICES = {
    CURRENT: ["", "algorithm.kl_beta=0.02 algorithm.kl_estimator=k2", "optim.micro_batch_tokens=8192"],
    LEGACY: ["", "", "rollout.engine=sglang rollout.engine_gpus=1"],
}


@each_version
def test_random_valid_runs_resolve_as_meant(version, samples):
    rng, wanted = random.Random(version), samples(20, 200)
    draws = (" ".join(rng.choice(row) for row in [*CHOICES, OWN_CHOICES[version]]) for _ in range(3 * wanted))
    jobs = (planned for draw in draws for planned in valid_jobs(*SKYRL, *VERSIONS[version], *draw.split()))
    for _ in range(wanted):
        assert_resolves_as_meant(next(jobs))


def typed(text):
    """As a user gives literal text to rlrun, which resolves `${...}` itself."""
    return format_value(text.replace("\\${", "\\\\${").replace("${", "\\${"))


@each_version
@pytest.mark.parametrize(
    "text", [AWKWARD, "${trainer.seed} \\${x} $", "a\\\\b\\", "1e-3", "null", "on", "a: b", "🙂\u2028\x85\t", "'\\'\""]
)
def test_text_arrives_unchanged(version, text):
    planned = job(
        *SKYRL,
        *VERSIONS[version],
        *(f"{key}={typed(f'/{text}')}" for key in ("model.path", "env.train_data", "run.root")),
        f"run.name={typed(text)}",
        f"native.skyrl.generator.chat_template_kwargs.role={typed(text)}",
        f"native.skyrl.generator.sampling_params.stop=[{typed(text)},end]",
    )
    config = resolved(planned)
    assert config["trainer.policy.model.path"] == config["trainer.ref.model.path"] == f"/{text}"
    assert config["data.train_data"] == [f"/{text}"]
    assert config["trainer.ckpt_path"] == f"/{text}/{planned.id}/checkpoints"
    assert config["trainer.run_name"] == config["generator.chat_template_kwargs.role"] == text
    assert config["generator.sampling_params.stop"] == [text, "end"]


def test_the_old_version_divides_by_its_length_limits():
    config = resolved(job(*SKYRL, *VERSIONS[LEGACY], "algorithm=dr_grpo"))
    assert config["trainer.algorithm.max_seq_len"] == 512 + 1024


def test_the_oracle_can_refuse():
    assert "refusal" in ask(CURRENT, args=[*job(*SKYRL).command.args, "trainer.policy_mini_batch_size=5"])


GRIDSIM_EXCEPTIONS = {
    "trainer.ckpt_path": "in the run's folder",
    "trainer.export_path": "in the run's folder",
    "trainer.log_path": "in the run's folder",
    "trainer.policy.model.lora.lora_sync_path": "in the run's folder",
    "trainer.run_name": "the run's name or id",
    "trainer.resume_mode": "a run resumes",
    "trainer.epochs": "one epoch ends before step 40 if there are fewer than 160 rows",
    "trainer.placement.ref_num_gpus_per_node": "left out: without KL there is no reference model",
}


def test_gridsim_is_its_script(tmp_path):
    script = json.loads((ROOT / "tests/backends/skyrl/gridsim.json").read_text())
    paths = ("model.path=qwen3-4b-gridsim-sft", "env.train_data=data/train.parquet", "env.eval_data=data/eval.parquet")
    planned = job("experiment=gridsim", *paths)
    assert (planned.command.entrypoint, planned.command.variables) == (script["entrypoint"], {})

    # Whole configs are compared, so each value that rlrun adds has to equal the script's default.
    ours, theirs = resolved(planned), accepted(CURRENT, script["args"])["config"]
    for key in ("data.train_data", "data.val_data"):
        theirs[key] = [str(tmp_path / path) for path in theirs[key]]
    changed = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
    given, expected = ({arg.partition("=")[0] for arg in args} for args in (planned.command.args, script["args"]))
    assert changed | (expected - given) == GRIDSIM_EXCEPTIONS.keys()
    manual = (ROOT / "docs/skyrl.md").read_text()
    assert [key for key in GRIDSIM_EXCEPTIONS if f"`{key}`" not in manual] == []
