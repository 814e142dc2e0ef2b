import json
from pathlib import Path

import pytest

from rlrun import backends
from rlrun.backends.support import VOCABULARY
from tests.helpers import HEADLINE, findings, fixed, job, megatron_flags, numbers_as_numbers, plan, the_error, write

EXPECTED = Path(__file__).parent
QWEN = ("model=qwen3_4b", "backend=megatron")
MEGATRON = backends.get("megatron")

SITE_AND_FOLDER_PATHS = {
    "save",
    "load",
    "tensorboard-dir",
    "data-cache-path",
    "pretrained-checkpoint",
    "tokenizer-model",
}
OPT_IN_LOGGER = {"wandb-project", "wandb-exp-name"}
DECLARED_IGNORED = {"fp8-interval", "use-mcore-models", "ckpt-fully-parallel-save"}
DROPPED = {"log-straggler"}  # It only opens a port, through which anyone can turn it on.
ADDED = {
    # 20 GiB hold 180 requests, each with 55 MiB of state and 47 blocks of 1.25 MiB; a multiple of 8 GPUs is needed.
    "inference-dynamic-batching-max-requests": [176],
    "save-interval": [2],
    # Megatron's defaults, written out because they decide the maths.
    "context-parallel-size": ["1"],
    "expert-model-parallel-size": ["1"],
    "rl-default-top-p": [0.0],
    # Lets a longer run load a shorter one's checkpoint.
    "override-opt-param-scheduler": [],
    # Saves before SLURM's time limit.
    "exit-signal-handler": [],
}


def comparable(flags):
    ignored = SITE_AND_FOLDER_PATHS | OPT_IN_LOGGER | DECLARED_IGNORED | DROPPED
    return numbers_as_numbers({name: words for name, words in flags.items() if name not in ignored})


def flags_of(*overrides):
    return megatron_flags(job(*overrides).command.args)


def test_the_headline_is_the_launch_script_with_its_faults_corrected():
    expected = json.loads((EXPECTED / "nemotron5_56b_dapo_2x8h100.json").read_text())
    command = job(*HEADLINE).command
    assert comparable(megatron_flags(command.args)) == comparable(expected["flags"] | ADDED)
    assert command.variables == expected["variables"]
    assert command.entrypoint == "train_rl.py"
    assert (DECLARED_IGNORED | DROPPED).isdisjoint(megatron_flags(command.args))


def test_with_room_to_spare_gsm8k_keeps_the_scripts_cuda_graphs_and_async_saves():
    expected = json.loads((EXPECTED / "nemotron5_56b_gsm8k.json").read_text())["flags"]
    del expected["train-samples"], expected["lr-warmup-samples"]
    corrected = {"train-iters": [320], "lr-warmup-iters": [0], "lr-decay-style": ["constant"]}
    corrected |= {"rl-default-temperature": [1.2], "exit-interval": [16]}
    found = flags_of("model=nemotron5_56b", "env=gsm8k", "hardware=8x8h100")
    assert comparable(found) == comparable(expected | corrected | ADDED)


def test_a_save_resumes():
    planned = job(*HEADLINE)
    flags = megatron_flags(planned.command.args)
    assert flags["save"] == flags["load"] == [str(planned.directory / "checkpoints")]
    assert "finetune" not in flags


def changes(*overrides):
    before, after = comparable(flags_of(*HEADLINE)), comparable(flags_of(*HEADLINE, *overrides))
    return {name: after.get(name) for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


@pytest.mark.parametrize("size", [8, 24, 32])
def test_the_group_size_changes_only_the_batch(size):
    assert changes(f"algorithm.group_size={size}") == {"grpo-group-size": [size], "global-batch-size": [64 * size]}


def test_minibatches_and_passes_keep_every_interval_the_same_in_rollouts():
    rollouts = {
        "train-iters": 320,
        "save-interval": 2,
        "exit-interval": 16,
        "eval-interval": 20,
        "save-retain-interval": 160,
    }
    in_updates = {name: [4 * count] for name, count in rollouts.items()}
    in_updates["exit-signal-handler"] = None  # It would save in the middle of a rollout.
    assert changes("algorithm.minibatches=4") == {"global-batch-size": [256], **in_updates}
    assert changes("algorithm.passes=4") == {"grpo-iterations": [4], **in_updates}
    assert changes("algorithm.minibatches=4", "optim.warmup_steps=5")["lr-warmup-iters"] == [20]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["run.save_every=25"], {"save-interval": [25], "save-retain-interval": [800]}),
        (["run.keep_every=null"], {"save-retain-interval": [322]}),
        (["run.keep_checkpoints=null"], {"save-retain-interval": None}),
        (["run.eval_every=null"], {"eval-interval": [320], "eval-iters": [0]}),
        (["optim.grad_clip=null"], {"clip-grad": [0]}),
        (["rollout.top_p=0.9"], {"rl-default-top-p": [0.9]}),
        (["optim.schedule=cosine"], {"lr-decay-style": ["cosine"], "override-opt-param-scheduler": None}),
        (["algorithm.loss_aggregation=sequence_mean"], {"calculate-per-token-loss": None}),
        (["algorithm.entropy_bonus=0.01"], {"grpo-entropy-term-weight": [0.01]}),
        (["algorithm.dynamic_sampling=true"], {"grpo-filter-groups-with-same-reward": []}),
        (
            ["algorithm.tis_cap=2"],
            {"rl-inference-logprobs-is-correction": [], "rl-importance-sampling-truncation-coef": [2]},
        ),
        (["rollout.partial=true"], {"rl-partial-rollouts": []}),
        (["rollout.asynchronous=true"], {"rl-partial-rollouts": []}),
        (
            ["rollout.engine_gpus=4"],
            {"rl-inference-tensor-model-parallel-size": [4], "inference-dynamic-batching-max-requests": [88]},
        ),
        (["rollout.engine_gpus=8"], {}),
        (["native.megatron.fp16=true", "+native.megatron.bf16=false"], {"fp16": [], "bf16": None}),
        (["native.megatron.rl-inference-parsers=[a,b]"], {"rl-inference-parsers": ["a", "b"]}),
        (["native.megatron.wandb-entity=-team"], {"wandb-entity": ["-team"]}),
    ],
)
def test_translation(overrides, expected):
    assert changes(*overrides) == expected


def test_each_argument_knows_its_keys():
    sources = {argument.words[0]: argument.keys for argument in job(*HEADLINE).command.arguments}
    assert all(sources.values())
    assert set(sources["--save-interval"]) == {"run.save_every", "algorithm.minibatches", "algorithm.passes"}


@pytest.mark.parametrize(
    ("overrides", "code"),
    [
        (["rollout.max_total_tokens=8191"], "length-not-divisible"),
        (["rollout.max_total_tokens=null"], "no-length-limit"),
        (["rollout.max_response_tokens=512"], "unsupported"),
        (["hardware=6x8h100"], "batch-not-divisible"),
        (["optim.micro_batch_size=2"], "unsupported"),
        (["model.parallel.tensor=16"], "layout-not-divisible"),
        (["model.parallel.pipeline=4", "hardware=4x8h100"], "layout-not-divisible"),
        (["model.parallel.expert=2"], "layout-not-divisible"),
        (["optim.warmup_steps=320"], "warmup-too-long"),
        (["run.seed=0"], "bad-value"),
        (["model.lora.rank=8"], "unsupported"),
        (["algorithm.dual_clip=3"], "unsupported"),
        (["algorithm.normalize_by_std=false"], "unsupported"),
        (["optim.micro_batch_size=null", "optim.micro_batch_tokens=12000"], "unsupported"),
        (["rollout.separate_gpus=8"], "unsupported"),
        (["rollout.engine_gpus=3"], "layout-not-divisible"),
        (["rollout.engine_gpus=16"], "layout-not-divisible"),
        (
            ["rollout.max_total_tokens=null", "rollout.max_prompt_tokens=100", "rollout.max_response_tokens=101"],
            "length-not-divisible",
        ),
        (["hardware=cpu"], "needs-cuda"),
        (["hardware=8x8h100", "model.recompute=true"], "recompute-with-cuda-graphs"),
    ],
)
def test_a_fault_is_refused_with_a_fix_that_works_when_pasted(overrides, code):
    assert fixed(code, *HEADLINE, *overrides) == the_error(*HEADLINE, *overrides)


def test_an_unsupported_value_names_the_backends_that_have_it():
    elsewhere = the_error(*HEADLINE, "model.lora.rank=8").message.partition("backend=")[2]
    assert elsewhere == "verl."  # The embedded trainer has LoRA too, but not the GPUs.


@pytest.mark.parametrize(
    ("flag", "key"),
    [
        ("grpo-group-size", "algorithm.group_size"),
        ("global_batch_size", "algorithm.minibatches"),
        ("model-temperature", "rollout.temperature"),
        ("train-samples", "run.steps"),
        ("recompute-method", "model.recompute"),
    ],
)
def test_a_native_key_that_the_run_sets_names_the_runs_key(flag, key):
    found = the_error(*HEADLINE, f"native.megatron.{flag}=1")
    assert (found.code, found.keys[1]) == ("native-key-taken", key)


def test_the_headline_says_that_it_offloads_and_has_no_warning():
    (found,) = findings(*HEADLINE, code="offload")
    assert "offload and recomputation are on" in found.message
    assert not findings(*HEADLINE, level="warning")


def test_what_megatron_cannot_build_or_grade_is_refused():
    assert {"unknown-family", "env-not-portable"} <= {
        finding.code for finding in findings("model=qwen3_27b", "env=native", "backend=megatron", level="error")
    }
    assert plan("model=nemotron5_56b", "hardware=1x1l40s").is_refused(launching=False)


def test_the_table_covers_the_vocabulary():
    assert MEGATRON.support_for(None).keys() == {*VOCABULARY, "model.from_scratch"}


def test_each_difference_is_told_to_a_run_that_it_touches_and_to_no_other():
    def told(*overrides):
        notes = [found for found in findings(*QWEN, *overrides, level="note") if found.code.endswith("-differs")]
        return {key for found in notes for key in found.keys}

    touched = told(
        *("algorithm.kl_beta=0.01", "algorithm.entropy_bonus=0.01", "rollout.temperature=0.7", "rollout.partial=true"),
        *("optim.warmup_steps=2", "optim.weight_decay=0.1", "model.parallel.tensor=2"),
        *("algorithm.prompts_per_step=4", "algorithm.minibatches=2"),
    )
    assert touched == {key for key, support in MEGATRON.support_for(None).items() if support.level == "differs"}
    one_limit = ("rollout.max_prompt_tokens=null", "rollout.max_response_tokens=null", "rollout.max_total_tokens=512")
    assert told(*one_limit, "run.eval_every=null") == {"algorithm.normalize_by_std", "env.shuffle"}


def test_truncated_importance_sampling_is_megatrons():
    """The expected values are what `calculate_grpo_loss` of Megatron-LM d98e8a64 returns."""
    import torch

    from rlrun.embedded import objective

    run = job(*HEADLINE, "algorithm.tis_cap=2", "algorithm.kl_beta=0.01").run
    rows = [[1.0] * 3, [-0.5, -1, -2], [-1.0] * 3, [-2, -1.3, -0.5], [-1.2] * 3]
    losses = objective.token_losses(objective.Tokens([3], *torch.tensor(rows)), run.algorithm)
    assert losses.total.tolist() == pytest.approx([-2.5580341470, -1.3496715000, -0.2188747509])


@pytest.mark.parametrize(
    ("overrides", "tokenizer", "use"),
    [
        ([], "Qwen/Qwen3-4B", "gives only the tokenizer"),
        (["model.path=/tuned"], "/tuned", "gives only the tokenizer"),
        (["model.tokenizer=/other"], "/other", "is not read"),
        (["native.megatron.tokenizer-type=TikTokenizer"], "<model.tokenizer>", "is not read"),
    ],
)
def test_beside_a_checkpoint_hugging_face_weights_give_at_most_the_tokenizer(overrides, tokenizer, use):
    assert flags_of(*QWEN, *overrides)["tokenizer-model"] == [tokenizer]
    assert use in findings(*QWEN, *overrides, "model.megatron_checkpoint=/m", code="weights-not-read")[0].message


def test_the_published_nemotron_needs_no_other_file():
    published = (*HEADLINE, "model.path=nvidia/Nemotron-H-56B-Base-8K")
    planned = job(*published)
    flags = megatron_flags(planned.command.args)
    assert flags["pretrained-checkpoint"] == [str(planned.directory / "converted/weights")]
    assert (flags["tokenizer-type"], flags["tokenizer-model"]) == (["HuggingFaceTokenizer"], [planned.run.model.path])
    assert not [found for found in findings(*published, level="needs") if found.keys[0].startswith("model.")]
    assert flags_of(*published, "model.tokenizer=/vocabulary.json")["tokenizer-type"] == ["TikTokenizer"]


@pytest.mark.parametrize("file", ["config.json", "common.pt"])
def test_a_folder_without_megatrons_marker_is_no_checkpoint(file):
    given = f"model.megatron_checkpoint={write(f'weights/{file}', '').parent}"
    (lack,) = (found for found in findings(*QWEN, given, level="needs") if "model.megatron_checkpoint" in found.keys)
    assert "has no latest_checkpointed_iteration.txt" in lack.message


def test_the_data_sets_of_megatrons_own_agents_are_needs(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    told = " ".join(found.message for found in findings(*HEADLINE, code="will-download"))
    assert "BytedTsinghua-SIA/DAPO-Math-17k" in told
    assert "Maxwell-Jia/AIME_2024" in told
    assert not any("BytedTsinghua" in found.message for found in findings(*HEADLINE, "env.reward=math"))


def test_the_vocabulary_is_given_by_the_flag_that_is_read():
    def sizes(*overrides):
        return {name: words for name, words in flags_of(*overrides).items() if "vocab" in name}

    assert sizes(*QWEN) == {"padded-vocab-size": ["151936"]}
    assert sizes(*QWEN, "native.megatron.tokenizer-type=TikTokenizer") == {"vocab-size": ["151936"]}
    assert sizes(*QWEN, "model.architecture.vocab_size=1001", "model.parallel.tensor=4") == {
        "padded-vocab-size": ["1004"]
    }


def test_a_move_may_drop_only_flags_for_memory_speed_or_logging():
    harmless = ["overlap-grad-reduce", "async-save", "ckpt-format", "cuda-graph-impl", "no-rope-fusion", "log-interval"]
    deciding = ["fp8-format", "bf16", "attention-dropout", "tokenizer-type", "rl-generation-lag", "langrl-env-config"]
    assert [name for name in harmless + deciding if MEGATRON.leaves_maths_alone(name)] == harmless
