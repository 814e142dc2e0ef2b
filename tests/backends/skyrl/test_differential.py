"""Random runs, valid and not: SkyRL's own validator takes all that rlrun takes, and each of rlrun's fixes works."""

import random

import pytest

from rlrun.backends.native.version import choose
from rlrun.backends.skyrl.versions import VERSIONS
from rlrun.config.overrides import format_value
from tests.helpers import findings, plan
from tests.rigs.skyrl_client import accepted

pytestmark = pytest.mark.heavy

SKYRL = ("backend=skyrl", "model=qwen3_4b", "env=gsm8k", "hardware=1x8h100", "algorithm.prompts_per_step=64")
SETTINGS = [
    *(f"algorithm={name}" for name in ("gspo", "cispo", "dr_grpo", "rloo", "dapo", "ppo", "reinforce_pp")),
    *(f"algorithm=ppo rollout.separate_gpus=2 hardware.reserved_gpus={n}" for n in (2, 3)),
    *(f"algorithm.{key}={n}" for key in ("prompts_per_step", "group_size", "minibatches") for n in (1, 2, 6, 16)),
    *(f"model.parallel.{key}={n}" for key in ("tensor", "pipeline", "context", "expert") for n in (2, 3, 4)),
    *(f"rollout.{key}={n}" for key in ("engine_gpus", "separate_gpus") for n in (2, 3, 4, 8, 16)),
    *(f"hardware.{key}={n}" for key in ("nodes", "gpus_per_node") for n in (2, 3, 4)),
    *(f"optim.micro_batch_{key}" for key in ("size=2", "size=3", "tokens=4096")),
    *("algorithm.kl_beta=0.01", "algorithm.kl_reward_beta=0.01", "algorithm.tis_cap=2", "model=qwen3_30b_a3b"),
    *("rollout.max_turns=3 rollout.max_total_tokens=8192", "rollout.max_turns=2", "rollout.max_total_tokens=1400"),
    *("rollout.engine=sglang", "optim.schedule=cosine", "optim.offload=true", "run.eval_every=null"),
    *["backend.engine=megatron", "model.lora.rank=8", "rollout.separate_gpus=4"] * 5,
]
E_, M_, P_ = "generator.inference_engine", "trainer.policy.megatron_config", "trainer.policy.torch_profiler_config"
SHARED_FEATURES = [
    "generator.batched=true generator.chat_template_kwargs.enable_thinking=false",
    "generator.step_wise_trajectories=true generator.use_conversation_multi_turn=false",
    "generator.chat_template.name_or_path=qwen3_with_thinking generator.sampling_params.logprobs=0",
    "generator.sampling_params.logprobs=2 generator.sampling_params.stop=[end]",
    "trainer.critic.model.path=/critic trainer.critic_mini_batch_size=7",
    "trainer.micro_forward_batch_size_per_gpu=0 trainer.logger=wandb",
    "trainer.policy.fsdp_config.fsdp_size=3 trainer.algorithm.zero_variance_filter=true",
]
# Keys that SkyRL checks against one another. A draw takes a part of a line.
FEATURES = {
    "0.4.0": [
        *SHARED_FEATURES,
        "trainer.flash_attn=false trainer.remove_microbatch_padding=false",
        "generator.merge_stepwise_output=true generator.step_wise_trajectories=true",
        "data.dataloader.persistent_workers=true data.dataloader.num_workers=0",
        f"{E_}.enable_return_routed_experts=true {E_}.distributed_executor_backend=mp "
        f"{M_}.moe_enable_routing_replay=true {M_}.transformer_config_kwargs.moe_router_fusion=true",
        f"trainer.algorithm.enable_sample_support_replay=true {E_}.enable_return_sample_support_set=true "
        "generator.sampling_params.top_k=20 generator.vision_language_generator=true",
        f"{E_}.weight_sync_backend=delta {E_}.delta_weight_sync.sync_dir=/sync {E_}.offload_kv_for_weight_sync=true",
        f"{E_}.delta_weight_sync.cloud_download_workers=2 {E_}.expert_parallel_size=2",
        f"{E_}.fp8_weight_sync_mode=auto {M_}.fp8_recipe=auto {E_}.weight_sync_backend=sharded_rdt",
        f"{M_}.fp8_param=true {M_}.ddp_config.fp8_param_gather=true {M_}.fp8_recipe=mxfp8",
        f"trainer.policy.model.lora.sync_mode=memory {M_}.lora_config.merge_lora=false "
        "trainer.policy.model.fake_int4_qat.enabled=true",
        f"{M_}.lora_config.experts_shared_outer_loras=true {M_}.lora_config.lora_type=canonical_lora",
        f"trainer.mtp.enabled=true {M_}.mtp_num_layers=0 {E_}.speculative_config.num_speculative_tokens=2",
        f"{E_}.run_engines_locally=false {E_}.external_proxy_url=proxy {E_}.external_server_urls=[server]",
        f"{E_}.enable_pd=true {E_}.num_prefill=2 {E_}.engine_init_kwargs.kv_transfer_config.kv_connector=Nixl",
        f"{E_}.enable_pd=true {E_}.prefill_init_kwargs.kv_transfer_config.kv_connector=Nixl "
        f"{E_}.decode_init_kwargs.kv_transfer_config.kv_connector=Nixl {E_}.num_prefill=1",
        f"{E_}.engine_init_kwargs.hf_overrides.rope_parameters.factor=4 "
        f"trainer.policy.model_config_kwargs.rope_parameters.factor=4 {E_}.engine_init_kwargs.rope_theta=1000",
        f"trainer.policy.language_model_only=true {E_}.language_model_only=true trainer.ref.language_model_only=true",
        f"{P_}.enable=true {P_}.save_path=/traces {P_}.export_type=stacks {P_}.with_stack=false",
    ],
    "0.3.1": [
        *SHARED_FEATURES,
        "trainer.flash_attn=false trainer.use_sample_packing=false",
        "generator.async_engine=false generator.batched=true generator.enable_http_endpoint=true",
        "generator.run_engines_locally=false generator.remote_inference_engine_urls=[a,b,c,d]",
        "generator.weight_sync_backend=gloo generator.inference_engine_expert_parallel_size=2",
    ],
}
VALUES = {"bool": [True, False], "int": [-1, 0, 1, 2, 64], "float": [-1, 0, 0.5, 2]}
ANY_VALUE = ["abc", 1.5, 0, True, ["a"], [1, 2], []]


@pytest.fixture(autouse=True)
def quick_plans_without_a_key(monkeypatch, presets_are_read_once):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)


def draw(rng, version):
    natives = [word for line in rng.sample(FEATURES[version], rng.choice([0, 0, 1, 1, 2])) for word in line.split()]
    natives = [word for word in natives if rng.random() < 0.6]
    table = choose(VERSIONS, rng.choice([version] * 9 + [*FEATURES])).table().entries
    for name in rng.sample(sorted(name for name in table if name[0] != "@"), rng.choice([0, 0, 0, 1, 2])):
        values = VALUES.get(table[name][0].split("|")[0], ANY_VALUE) if rng.random() < 0.9 else ANY_VALUE
        natives.append(f"{name.replace('*', 'option')}={format_value(rng.choice(values))}")
    settings = " ".join(rng.sample(SETTINGS, rng.choice([0, 1, 1, 2, 3]))).split()
    return [*SKYRL, f"backend.version={version}", *settings, *(f"native.skyrl.{word}" for word in natives)]


def refusals(planned):
    return [found for found in planned.all_findings() if found.level == "error" or found.code == "missing-secret"]


# Hydra takes ten times as long over the old version's arguments.
@pytest.mark.parametrize(("version", "counts"), [("0.4.0", (50, 1000)), ("0.3.1", (20, 100))])
def test_skyrl_accepts_every_run_that_rlrun_accepts(version, counts, samples):
    rng, count = random.Random(version), samples(*counts)
    plans = (plan(*draw(rng, version)) for _ in range(count))
    jobs = [planned.runs[0].job for planned in plans if not refusals(planned)]
    assert 0.15 * count <= len(jobs) <= 0.8 * count
    for job in jobs:
        accepted(version, job.command.args)


@pytest.mark.parametrize("version", FEATURES)
def test_the_fix_for_any_native_key_works(version, samples):
    rng, tried = random.Random(version), 0
    for _ in range(samples(40, 300)):
        overrides = draw(rng, version)
        before = plan(*overrides).all_findings()
        errors = {(found.code, found.keys[:1]) for found in before if found.level == "error"}
        for found in before:
            is_native = found.keys and found.keys[0].startswith("native.") and found.code != "native-key-taken"
            if is_native and found.level == "error":
                after = findings(*overrides, *found.fix, level="error")
                assert found not in after, overrides
                # A value that was refused is not held to the requirements until it is mended.
                if found.code == "conflict":
                    assert {(other.code, other.keys[:1]) for other in after} <= errors, (overrides, found)
                tried += 1
    assert tried >= 10
