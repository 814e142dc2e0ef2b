"""Native keys: what verl would refuse, fail on later, or never read."""

import re

import pytest

from rlrun.backends.native.version import choose
from rlrun.backends.verl.versions import VERSIONS
from tests.backends.verl.runs import ACTOR, ASYNC, OLD, OWN_ENV, QWEN, ROLLOUT, parsed, values_of
from tests.helpers import findings, fixed, job, the_error

MODEL, REF = "actor_rollout_ref.model", "actor_rollout_ref.ref"
MEGATRON = "backend.engine=megatron"


def overrides(text):
    """A word that starts with `@` is a native key."""
    return [*OWN_ENV, *(word.replace("@", "native.verl.") for word in text.split())]


@pytest.mark.parametrize(
    ("text", "code", "fix"),
    [
        ("@data.promt_key=q", "unknown-key", "@data.prompt_key=q"),
        ("@trainer.tset_freq=5", "unknown-key", "run.eval_every=5"),
        (f"@{ACTOR}.enforce_eager=true", "unknown-key", f"@{ROLLOUT}.enforce_eager=true"),
        (f"@{ACTOR}.kl_reward_loss_coeff=0.1", "unknown-key", None),
        (f"@{ACTOR}.fsdp_config.param_offload=true {MEGATRON}", "unknown-key", ""),
        ("@trainer=fast", "unknown-key", ""),
        ("@trainer.device.name=cpu", "unknown-key", None),
        ("@ray_init.num_cpus=64", "moved-key", "@ray_kwargs.ray_init.num_cpus=64"),
        (f"{OLD} @ray_kwargs.ray_init.num_cpus=64", "moved-key", "@ray_init.num_cpus=64"),
        (
            f"@{ROLLOUT}.multi_turn.max_turns=5 @{ROLLOUT}.multi_turn.tool_config_path=/t",
            "moved-key",
            "rollout.max_turns=5",
        ),
        (f"{MEGATRON} @{ACTOR}.megatron.grad_offload=true", "moved-key", ""),
        ("@reward_model.micro_batch_size_per_gpu=4", "moved-key", ""),
        ("@reward_model.reward_manager=dapo", "ignored-key", "@reward.reward_manager.name=dapo"),
        (f"@{ACTOR}.fsdp_config.strategy=fsdp2", "ignored-key", f"@{ACTOR}.strategy=fsdp2"),
        ("@data.truncation=left", "ignored-key", ""),
        ("@critic.optim.lr=1e-5", "ignored-key", ""),
        (f"model.lora.rank=8 @{MODEL}.lora.dropout=0.1", "ignored-key", ""),
        (f"@{ROLLOUT}.n=16", "native-key-taken", "algorithm.group_size=16"),
        (f"@{ACTOR}.clip_ratio=0.1", "native-key-taken", "algorithm.clamp_eps_lower=0.1 algorithm.clamp_eps_upper=0.1"),
        (f"@{ACTOR}.clip_ratio_high=abc", "native-key-taken", ""),
        (f"@{ACTOR}.strategy=megatron", "native-key-taken", MEGATRON),
        (f"@{ROLLOUT}.log_prob_use_dynamic_bsz=false", "native-key-taken", ""),
        ("@trainer.seed=3", "native-key-taken", "run.seed=3"),
        ("@trainer.val_only=true", "native-key-taken", "run.steps=0"),
        (f"@{ROLLOUT}.enforce_eager=no", "bad-value", f"@{ROLLOUT}.enforce_eager=false"),
        (f"@{ROLLOUT}.max_num_seqs=1e3", "bad-value", f"@{ROLLOUT}.max_num_seqs=1000"),
        (f"@{ROLLOUT}.top_k=many", "bad-value", ""),
        (f"@{ACTOR}.optim.optimizer=adamw", "bad-value", f"@{ACTOR}.optim.optimizer=AdamW"),
        (f"@{ROLLOUT}.load_format=true", "bad-value", ""),
        ("@reward.num_workers=0", "bad-value", ""),
        ("@trainer.logger=[console,wanb]", "bad-value", "@trainer.logger=[console,wandb]"),
        (f"{OLD} @trainer.logger=[console,file]", "bad-value", "@trainer.logger=[console]"),
        (f"@{ROLLOUT}.mode=sync", "bad-value", f"@{ROLLOUT}.mode=async"),
        (f"@{ROLLOUT}.pipeline_model_parallel_size=2", "bad-value", f"@{ROLLOUT}.pipeline_model_parallel_size=1"),
        (f"@{ROLLOUT}.max_model_len=50000", "bad-value", f"@{ROLLOUT}.max_model_len=40960"),
        ("@reward.custom_reward_function.path=reward.py", "bad-value", None),
        (f"@{ROLLOUT}.max_model_len=100", "budget-too-small", None),
        (f"@{ROLLOUT}.log_prob_max_token_len_per_gpu=100", "budget-too-small", None),
        (
            f"rollout.engine_gpus=4 @{ROLLOUT}.data_parallel_size=4",
            "layout-not-divisible",
            f"@{ROLLOUT}.data_parallel_size=2",
        ),
        (f"@{ACTOR}.fsdp_config.fsdp_size=6", "layout-not-divisible", f"@{ACTOR}.fsdp_config.fsdp_size=4"),
        (
            f"model.parallel.pipeline=2 @{ACTOR}.megatron.virtual_pipeline_model_parallel_size=4",
            "layout-not-divisible",
            None,
        ),
        (f"@{ROLLOUT}.expert_parallel_size=4", "conflict", ""),
        (f"model.parallel.context=2 @{MODEL}.use_remove_padding=false", "conflict", None),
        (f"@{ACTOR}.checkpoint.async_save=true", "conflict", ""),
        (f"{' '.join(ASYNC)} rollout.separate_gpus=4 @{ROLLOUT}.checkpoint_engine.backend=naive", "conflict", ""),
        ("@critic.enable=true", "conflict", ""),
        ("@data.train_max_samples=3", "too-few-prompts", None),
        ("@data.gen_batch_size=7", "batch-not-divisible", ""),
        (f"@{ACTOR}.checkpoint.save_contents=[hf_model]", "partial-checkpoint", None),
        ("hardware=2x8h100 @ray_kwargs.ray_init.num_cpus=64", "ray-already-sized", ""),
        ("@ray_kwargs.ray_init.num_gpus=4", "ray-too-small", "@ray_kwargs.ray_init.num_gpus=8"),
        ("@reward.reward_model.enable_resource_pool=true", "ray-too-small", "hardware.reserved_gpus=4"),
        (f"@{ACTOR}.optim.min_lr_ratio=0.1", "no-effect", "optim.schedule=cosine"),
        (f"@{MODEL}.target_modules=[q_proj]", "no-effect", "model.lora.rank=32"),
        (f"@{REF}.use_torch_compile=false", "no-effect", "algorithm.kl_beta=0.001"),
        (f"@{ACTOR}.fsdp_config.offload_policy=true", "no-effect", f"@{ACTOR}.strategy=fsdp2"),
        (f"@{ROLLOUT}.engine_kwargs.sglang.attention_backend=fa3", "no-effect", "rollout.engine=sglang"),
        (f"{OLD} env.shuffle=false", "no-effect", "env.shuffle=true"),
    ],
)
def test_a_finding_and_what_its_fix_sets(text, code, fix):
    sets = [word for word in list(fixed(code, *overrides(text)).fix) if not word.startswith("~")]
    assert fix is None or sets == fix.replace("@", "native.verl.").split()


@pytest.mark.parametrize(
    "text",
    [
        f"@{ROLLOUT}.repetition_penalty=1.1 @{ROLLOUT}.engine_kwargs.vllm.swap_space=8 @data.cache_dir=/cache",
        f"@{ACTOR}.fsdp_config.mixed_precision.param_dtype=bf16 @{MODEL}.override_config.rope_scaling.factor=4",
        f"{MEGATRON} @{ACTOR}.megatron.override_transformer_config.moe_router_dtype=fp32",
        f"{OLD} @{ACTOR}.fsdp_config.model_dtype=bf16 @custom_reward_function.reward_kwargs.scale=2",
        f"rollout.engine_gpus=2 @{ROLLOUT}.data_parallel_size=4 @{ROLLOUT}.expert_parallel_size=8",
        "@ray_kwargs.ray_init.runtime_env.env_vars.A=b @reward.reward_kwargs.scale=2 @data.val_max_samples=-1",
    ],
)
def test_keys_that_verl_reads_though_its_yaml_lacks_them_raise_no_alarm(text):
    alarms = findings(*overrides(text), "run.silence=[memory]")
    assert [found.message for found in alarms if found.level in ("error", "warning")] == []


def test_under_a_custom_entry_point_an_unknown_key_is_only_a_note():
    text = f"backend.entrypoint=fork.main @{ACTOR}.kl_reward_loss_coef=0.1 @custom_reward_function.name=f"
    assert parsed(job(*overrides(text)).command.args)[f"{ACTOR}.kl_reward_loss_coef"] == 0.1
    assert len(findings(*overrides(text), level="note", code="unverified-key")) == 2
    assert the_error(*overrides(f"{text} @{ROLLOUT}.enforce_eager=maybe")).code == "bad-value"


def test_a_swept_key_that_the_run_leaves_idle_is_an_inert_axis():
    fixed("inert-axis", *QWEN, f"native.verl.{ACTOR}.optim.min_lr_ratio=0.1,0.2", multirun=True)


def test_each_key_of_the_old_verl_that_has_moved_arrives_at_one_of_the_new():
    old, new = choose(VERSIONS, "0.4.1").table(), VERSIONS[0].table()
    gone = (name for name in old.names if name not in new.entries and not re.match("reward_model|.*profiler.d", name))
    moved = {name: next(VERSIONS[0].moved_to(name), None) for name in gone}
    assert [name for name, there in moved.items() if there and not new.find(there)] == []
    assert sum(map(bool, moved.values())) > 10


def test_keys_can_be_written_as_null():
    nulls, window = "native.verl.null_keys", f"{ROLLOUT}.max_model_len"
    values = values_of(f"{nulls}=[{window},{ROLLOUT}.max_num_seqs]")
    assert (values[window], values[f"{ROLLOUT}.max_num_seqs"]) == (None, None)
    assert "decided by optim.lr" in fixed("native-key-taken", *QWEN, f"{nulls}={ACTOR}.optim.lr").message
    assert [the_error(*QWEN, f"{nulls}={name}").code for name in ("config-name", "'a b'")] == ["bad-value"] * 2
    assert the_error(*QWEN, f"{nulls}=trainer.logger").code == "native-key-taken"
    assert f"Did you mean {window}?" in fixed("unknown-key", *QWEN, f"{nulls}=[{window}x]").message
