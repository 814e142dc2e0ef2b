"""Each finding of slime's own rules, and that its fix works when pasted."""

import pytest

from rlrun.backends.mcore import native as mcore
from rlrun.backends.native.rules import Requirement, Unused
from rlrun.backends.slime import native
from rlrun.backends.slime.versions import V0_3_1
from tests.helpers import findings, fixed, job, megatron_flags, plan

SLIME = ("model=qwen3_4b", "env=dapo", "backend=slime", "hardware=2x8h100")
OWN_GRADER = (*SLIME, "env.reward=null")


def overrides(text):
    """`--NAME` stands for `native.slime.NAME`, and a flag without a value is true."""
    words = (word if "=" in word else f"{word}=true" for word in text.split())
    return [word.replace("--", "native.slime.", 1) if word.startswith("--") else word for word in words]


@pytest.mark.parametrize(
    ("given", "code", "words"),
    [
        ("algorithm.prompts_per_step=6", "batch-not-divisible", "prompts_per_step=8"),
        ("rollout.engine_gpus=3", "layout-not-divisible", "engine_gpus=2"),
        (
            "model=qwen2_5_14b hardware.nodes=1 hardware.gpus_per_node=5 rollout.engine_gpus=5",
            "layout-not-divisible",
            "8 key",
        ),
        ("--sglang-pipeline-parallel-size=2", "layout-not-divisible", "each stage"),
        ("rollout.engine_gpus=4 --sglang-pp-size=2 --sglang-ep-size=4", "layout-not-divisible", "ep-size=2"),
        ("rollout.engine_gpus=2 --sglang-dp-size=2", "conflict", "dp-attention"),
        ("model.parallel.context=2 --seq-length=4098", "length-not-divisible", "4098"),
        ("--max-position-embeddings=2048", "conflict", "4096"),
        ("rollout.max_response_tokens=null", "no-length-limit", "response limit"),
        ("rollout.max_total_tokens=2048 --custom-generate-function-path=my.generate", "conflict", "no response"),
        ("optim.warmup_steps=320", "warmup-too-long", "warmup_steps=32"),
        ("env=native", "no-reward", "rm-type=math"),
        ("env=gsm8k --rm-type=maths", "bad-value", "rm-type=math"),
        ("--rm-type=xyz", "bad-value", "rm-type=dapo"),
        ("env=gsm8k --rm-type=dapo", "conflict", "returns a dict"),
        ("env=gsm8k --rm-type=boxed_math", "reward-always-zero", "out of its box"),
        ("--rm-type=math", "conflict", "returns a number"),
        ("--label-key=false", "missing-value", "label"),
        ("--custom-rm-path=my.reward", "reward-may-be-misread", "field score"),
        ("--group-rm", "conflict", "first evaluation"),
        ("--group-rm run.steps=0", "conflict", "first evaluation"),
        ("rollout.asynchronous=true run.eval_every=null", "conflict", "separate_gpus=8"),
        ("backend.entrypoint=train_async.py", "conflict", "separate_gpus=8"),
        ("backend.entrypoint=train_async.py hardware=1x1h100", "conflict", "hardware=1x8h100"),
        ("rollout.asynchronous=true rollout.separate_gpus=8", "conflict", "asked to evaluate"),
        (
            "rollout.asynchronous=true algorithm.dynamic_sampling=true rollout.separate_gpus=8 run.eval_every=null",
            "conflict",
            "never calls the filter",
        ),
        ("--over-sampling-batch-size=0", "conflict", "over-sampling-batch-size=128"),
        ("--use-rollout-logprobs algorithm.tis_cap=2", "conflict", "tis_cap"),
        ("--allgather-cp model.parallel.context=2", "conflict", "model.parallel.context=2"),
        ("--use-opd --opd-type=megatron", "conflict", "opd-teacher-load"),
        ("--use-tensorboard", "conflict", "tb-project-name"),
        ("--disable-rollout-global-dataset", "conflict", "rollout-function-path"),
        ("--deterministic-mode", "conflict", "NCCL_ALGO=Ring"),
        ("--optimizer=muon", "unsupported", "distributed optimiser"),
        ("--start-rollout-id=5", "unsupported", "each restart"),
        ("algorithm.passes=2", "unsupported", "algorithm.passes=1"),
        ("model.lora.rank=8", "unsupported", "model.lora.rank=0"),
        ("rollout.engine=vllm", "unsupported", "rollout.engine=null"),
        ("hardware=cpu", "needs-cuda", "CUDA"),
        ("rollout.partial=true", "no-effect", "over-sampling-batch-size=128"),
        ("rollout.eval_temperature=1 run.eval_every=null", "no-effect", "rollout.eval_temperature"),
        ("--tis-clip-low=0.5", "no-effect", "tis_cap=2"),
        ("--update-weights-interval=4", "no-effect", "keep-old-actor"),
        ("--offload-train=false", "no-effect", "no-offload-train=true"),
        ("--use-stateless-adam --no-save-optim --no-load-optim", "no-effect", "betas"),
        ("--no-load-optim optim.warmup_steps=5", "schedule-restarts", "begins"),
        ("--rollout-seed=1", "fixed-prompt-order", "run.seed"),
    ],
)
def test_a_finding_gives_a_fix_that_works(given, code, words):
    assert words in fixed(code, *OWN_GRADER, *overrides(given)).message


@pytest.mark.parametrize(
    ("given", "code", "words"),
    [
        ("--rm-type=remote_rm", "missing-value", "rm-url=URL"),
        ("--eval-prompt-data=[a,/a.jsonl,/b.jsonl]", "bad-value", "[NAME,PATH]"),
    ],
)
def test_a_finding_names_what_only_the_user_can_fill_in(given, code, words):
    findings = plan(*OWN_GRADER, *overrides(given)).all_findings()
    assert any(one.code == code and words in one.message for one in findings)


def switching_on(condition):
    key = V0_3_1.table().find(condition.key)
    usual = {"bool": True, "int": 2, "float": 0.5, "str": "/somewhere"}[key.types[0]]
    value = next(value for value in (usual, *key.choices, *condition.wording[1:].split()) if condition.test(value))
    return f"native.slime.{condition.key}={str(value).lower()}"


@pytest.mark.parametrize(
    "rule",
    [
        rule
        for rule in native.RULES
        if isinstance(rule, Requirement | Unused) and not rule.when.others and rule not in mcore.RULES
    ],
    ids=lambda rule: rule.when.subject.key,
)
def test_a_flag_without_its_companion_has_a_fix_that_works(rule):
    given = (*SLIME, "rollout.separate_gpus=8", switching_on(rule.when.subject))
    found = fixed("conflict" if isinstance(rule, Requirement) else "no-effect", *given)
    assert found.keys[0] == f"native.slime.{rule.when.subject.key}"


@pytest.mark.parametrize(
    ("given", "code", "pasted_last"),
    [
        ("--balance-dat", "unknown-key", "--balance-data"),
        ("--balance_data", "unknown-key", "--balance-data"),
        ("--apply-chat-templat=false", "unknown-key", "--apply-chat-template=false"),
        ("--max-running-requests=64", "unknown-key", "--sglang-max-running-requests=64"),
        ("--entropy-coeff=0.01", "unknown-key", "algorithm.entropy_bonus=0.01"),
        ("--eps-clip-low=0.1", "unknown-key", "algorithm.clamp_eps_lower=0.1"),
        ("--sglang-tp-size=2", "unknown-key", "rollout.engine_gpus=2"),
        ("--use-score-centering", "unknown-key", "backend.version=unverified"),
        ("--sglang-router-policy=random", "moved-key", "--router-policy=random"),
        ("--off-policy-correction-clip-threshold=2", "moved-key", "algorithm.tis_cap=2"),
        ("--checkpoint-activations", "moved-key", "model.recompute=true"),
        ("--grpo-kl-beta=0.01", "ignored-key", "algorithm.kl_beta=0.01"),
        ("--wandb-entity=team", "ignored-key", "--wandb-team=team"),
        ("--balance-data=1", "bad-value", "--balance-data"),
        ("--rollout-top-k=20.0", "bad-value", "--rollout-top-k=20"),
        ("--loss-mask-type=qwen_3", "bad-value", "--loss-mask-type=qwen3"),
        ("--attention-backend=flash2", "bad-value", "--attention-backend=flash"),
    ],
)
def test_a_native_key_that_slime_would_drop_or_misread_is_given_its_true_form(given, code, pasted_last):
    found = fixed(code, *OWN_GRADER, *overrides(given))
    assert (found.level, list(found.fix)[-1:]) == ("error", overrides(pasted_last))


@pytest.mark.parametrize(
    ("given", "code", "words"),
    [
        ("--lora-rank=8", "unknown-key", "model.lora.rank"),
        ("--global-batch-siz=8", "unknown-key", "algorithm.minibatches"),
        ("--data-path=/rows", "ignored-key", "env.train_data"),
        ("--rl-use-sequence-packing", "ignored-key", "never reads"),
        ("--log-probs-max-tokens-per-gpu=8", "ignored-key", "never reads"),
        ("--rollout-top-k=1.5", "bad-value", "takes a whole number"),
        ("--rollout-top-k", "bad-value", "takes a whole number"),
        ("--rollout-top-k=[1,2]", "bad-value", "takes one value"),
        ("--sglang-hicache-ratio=big", "bad-value", "takes a number"),
        ("--rollout-stop=[a,-b]", "bad-value", "starts with a dash"),
        ("--apply-chat-template-kwargs=think", "bad-value", "takes JSON"),
    ],
)
def test_otherwise_it_is_told_why_and_taken_away(given, code, words):
    found = fixed(code, *OWN_GRADER, *overrides(given))
    assert words in found.message
    assert list(found.fix) == [f"~{found.keys[0]}"]


@pytest.mark.parametrize(
    ("given", "owner"),
    [
        ("--eps_clip=0.1", "algorithm.clamp_eps_lower"),
        ("--use-kl-loss", "algorithm.kl_beta"),
        ("--colocate=false", "rollout.separate_gpus"),
        ("--train-iters=5", "run.steps"),
        ("--save-retain-interval=40", "run.keep_every"),
    ],
)
def test_a_flag_that_the_run_decides_names_its_key(given, owner):
    (found,) = findings(*SLIME, *overrides(given), level="error")
    assert (found.code, found.keys[1]) == ("native-key-taken", owner)


@pytest.mark.parametrize("other", ["backend.version=unverified", "backend.entrypoint=fork.py"])
@pytest.mark.parametrize(
    ("name", "words"), [("balance-dat", "native.slime.balance-data"), ("mock-data", "never reads")]
)
def test_where_the_flags_are_not_known_an_odd_one_is_a_note(other, name, words):
    given = (*SLIME, other, f"native.slime.{name}=true")
    assert f"--{name}" in job(*given).command.args
    (found,) = findings(*given, level="note", code="unverified-key")
    assert words in found.message


def test_slimes_other_entry_point_has_no_more_flags():
    given = ("backend.entrypoint=train_async.py", "rollout.separate_gpus=8", "native.slime.balance-dat=true")
    fixed("unknown-key", *SLIME, *given)


def test_the_unused_sequence_length_is_one_that_context_parallelism_can_cut():
    planned = job(*SLIME, "hardware.nodes=3", "model.parallel.context=3")
    assert megatron_flags(planned.command.args)["seq-length"] == ["4098"]


@pytest.mark.parametrize(
    ("axis", "is_inert"),
    [("optim.adam_beta2=0.9,0.98", True), ("algorithm.clamp_eps_upper=0.2,0.28", True), ("run.seed=1,2", False)],
)
def test_the_coding_agents_inert_axes(axis, is_inert):
    given = ("experiment=coding_agent", axis)
    assert bool(findings(*given, code="inert-axis", multirun=True)) == is_inert
    if is_inert:
        fixed("inert-axis", *given, multirun=True)


@pytest.mark.parametrize("older_policy", ["use-rollout-logprobs", "keep-old-actor"])
def test_with_an_older_policy_the_clamp_matters_at_one_update(older_policy):
    sweep = (*SLIME, "algorithm.minibatches=1", "algorithm.clamp_eps_upper=0.2,0.28")
    assert findings(*sweep, code="inert-axis", multirun=True)
    assert not findings(*sweep, f"native.slime.{older_policy}=true", code="inert-axis", multirun=True)


def test_no_rule_objects_to_the_reference_experiment():
    found = findings("experiment=coding_agent")
    assert [one.message for one in found if one.level in ("error", "warning") and "native" in str(one.keys)] == []


def test_an_overlapped_reduction_fails_at_the_second_step():
    run = ("model=qwen3_4b", "backend=slime", "native.slime.overlap-grad-reduce=true")
    assert "second step" in fixed("unsupported", *run).message


def test_an_evaluation_has_a_schedule_that_outlasts_its_warm_up():
    """The v0.3.1 tag builds one, and Megatron asserts 0 <= warm-up < decay."""
    flags = megatron_flags(job("model=qwen3_4b", "backend=slime", "run.steps=0", "optim.warmup_steps=3").command.args)
    assert int(flags["lr-warmup-iters"][0]) < int(flags["lr-decay-iters"][0])
