"""Native keys: their names, values and combinations, and those that would do nothing."""

import pytest

from tests.helpers import findings, fixed, job, the_error, write
from tests.rigs.skyrl_client import resolved

SKYRL = ("backend=skyrl", "model=qwen3_4b", "env=gsm8k", "hardware=1x8h100")
LEGACY = "backend.version=0.3.1"
SECTIONS = ("trainer.", "generator.", "data.", "environment.")
OWN = "backend.entrypoint=my.main"
ENGINE = "generator.inference_engine"


def overrides(text):
    """With the prefix that native keys have."""
    words = text.split()
    return [
        f"{'~' * (w[0] == '~')}native.skyrl.{w.lstrip('~')}" if w.lstrip("~").startswith(SECTIONS) else w for w in words
    ]


@pytest.mark.parametrize(
    ("code", "given", "fix"),
    [
        ("unknown-key", "trainer.eval_batch_sise=8", "~trainer.eval_batch_sise trainer.eval_batch_size=8"),
        (
            "unknown-key",
            "trainer.algorithm.eps_clip_hi=0.3",
            "~trainer.algorithm.eps_clip_hi algorithm.clamp_eps_upper=0.3",
        ),
        ("moved-key", "generator.async_engine=false", "~generator.async_engine"),
        ("unknown-key", f"{LEGACY} trainer.mtp.enabled=true", "~trainer.mtp.enabled"),
        ("moved-key", "generator.max_num_seqs=8", f"~generator.max_num_seqs {ENGINE}.max_num_seqs=8"),
        ("moved-key", "generator.num_inference_engines=8", "~generator.num_inference_engines"),
        (
            "moved-key",
            "trainer.use_sample_packing=false",
            "~trainer.use_sample_packing trainer.remove_microbatch_padding=false",
        ),
        ("moved-key", f"{ENGINE}.engine_init_kwargs.rope_theta=9", f"~{ENGINE}.engine_init_kwargs.rope_theta"),
        ("bad-value", "generator.batched=flase", "generator.batched=false"),
        ("bad-value", "trainer.eval_batch_size=64.0", "trainer.eval_batch_size=64"),
        ("bad-value", "trainer.eval_batch_size=abc", "~trainer.eval_batch_size"),
        ("bad-value", "trainer.logger=[console,wandb]", "trainer.logger=console"),
        ("bad-value", "trainer.logger=tensorbord", "trainer.logger=tensorboard"),
        ("bad-value", "generator.sampling_params.stop=end", "generator.sampling_params.stop=[end]"),
        ("bad-value", "generator.sampling_params.logprobs=5", "generator.sampling_params.logprobs=1"),
        ("bad-value", f"{LEGACY} generator.sampling_params.logprobs=1", "generator.sampling_params.logprobs=0"),
        (
            "ignored-key",
            "generator.sampling_params.repetition_penalty=1.1",
            "~generator.sampling_params.repetition_penalty "
            "generator.sampling_params.additional_kwargs.repetition_penalty=1.1",
        ),
        (
            "ignored-key",
            "generator.sampling_params.additional_kwargs.top_k=5",
            "~generator.sampling_params.additional_kwargs.top_k generator.sampling_params.top_k=5",
        ),
        (
            "ignored-key",
            f"{ENGINE}.enable_chunked_prefill=false",
            f"~{ENGINE}.enable_chunked_prefill {ENGINE}.engine_init_kwargs.enable_chunked_prefill=false",
        ),
        ("ignored-key", "trainer.fully_async.enabled=true", "~trainer.fully_async.enabled"),
        ("no-effect", "trainer.algorithm.zero_variance_filter=true", "generator.batched=true"),
        ("no-effect", "generator.batched=true generator.zero_reward_on_non_stop=true", "generator.batched=false"),
        ("no-effect", "trainer.policy.megatron_config.moe_aux_loss_coeff=0.1", "backend.engine=megatron"),
        ("no-effect", "trainer.policy.model.lora.dropout=0.1", "model.lora.rank=32"),
        ("no-effect", "trainer.update_ref_every_epoch=true", "algorithm.kl_beta=0.001"),
        ("unknown-env", "env=native environment.env_class=gsm8", "environment.env_class=gsm8k"),
        ("conflict", "trainer.policy.fsdp_config.fsdp_size=3", "~trainer.policy.fsdp_config.fsdp_size"),
        (
            "conflict",
            "generator.chat_template.name_or_path=qwen9",
            "generator.chat_template.name_or_path=qwen3_with_thinking",
        ),
        (
            "conflict",
            "generator.chat_template.name_or_path=qwen3_with_thinking algorithm.tis_cap=2",
            "~generator.chat_template.name_or_path",
        ),
        (
            "conflict",
            "generator.merge_stepwise_output=true generator.batched=true",
            "generator.step_wise_trajectories=true generator.batched=false",
        ),
        ("conflict", f"{OWN} trainer.fully_async.enabled=true", "trainer.fully_async.enabled=false"),
        (
            "conflict",
            f"{OWN} trainer.fully_async.enabled=true algorithm=cispo algorithm.minibatches=1 rollout.separate_gpus=4 "
            "algorithm.prompts_per_step=16",
            "trainer.algorithm.cispo.cispo_anchor=rollout trainer.fully_async.num_parallel_generation_workers=80",
        ),
        ("warmup-too-long", "backend.engine=megatron run.steps=10 optim.warmup_steps=10", "optim.warmup_steps=1"),
    ],
)
def test_a_fault_has_its_fix(code, given, fix):
    assert list(findings(*SKYRL, *overrides(given), code=code)[0].fix) == overrides(fix)
    fixed(code, *SKYRL, *overrides(given))


def test_a_moved_key_that_the_run_decides_names_its_owner():
    message = the_error(*SKYRL, *overrides("generator.gpu_memory_utilization=0.5")).message
    assert "rollout.engine_memory_fraction=0.5" in message


@pytest.mark.parametrize(
    "given",
    [
        "model.lora.rank=8 trainer.policy.model.lora.target_modules=[q_proj,v_proj]",
        "generator.sampling_params.repetition_penalty=1 generator.sampling_params.min_p=0",
        f"{ENGINE}.engine_init_kwargs.max_model_len=-1 trainer.policy.fsdp_config.fsdp_size=4",
        f"{LEGACY} trainer.logger=[console,tensorboard] generator.sampling_params.repetition_penalty=1.1",
        f"{LEGACY} model.lora.rank=8 trainer.policy.model.lora.dropout=0.1",
    ],
)
def test_a_good_key_raises_no_alarm(given):
    assert [found for found in findings(*SKYRL, *overrides(given)) if "native.skyrl" in " ".join(found.keys)] == []


@pytest.mark.heavy
def test_a_custom_chat_template_turns_the_log_probabilities_off():
    config = resolved(job(*SKYRL, *overrides("generator.chat_template.name_or_path=qwen3_without_thinking")))
    assert [config[f"generator.{kind}sampling_params.logprobs"] for kind in ("", "eval_")] == [None, None]


def test_a_file_in_skyrls_own_layout_must_have_chats_enough_for_a_step():
    chats = write("chats.jsonl", '{"prompt": [{"role": "user", "content": "1 + 1?"}]}\n' * 8)
    own = (*SKYRL, "env=native", "run.eval_every=null", "algorithm.prompts_per_step=16", "algorithm.minibatches=1")
    assert list(fixed("too-few-prompts", *own, f"env.train_data={chats}").fix) == ["algorithm.prompts_per_step=8"]
    texts = write("texts.jsonl", '{"prompt": "1 + 1?"}\n' * 16)
    assert findings(*own, f"env.train_data={texts}", code="data-format", level="needs")
    assert not findings(*own, f"env.train_data={texts}", OWN, code="data-format")
