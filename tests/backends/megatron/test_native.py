"""Native flags that Megatron would refuse, fail on later or ignore. Each fix is pasted."""

import pytest

from tests.backends.megatron.rig import megatron
from tests.helpers import HEADLINE, findings, fixed, job, plan

pytestmark = pytest.mark.usefixtures("presets_are_read_once")

QWEN = ("model=qwen3_4b", "backend=megatron")
MOE = ("model=qwen3_30b_a3b", "model.parallel.expert=4", "hardware=1x8h100")


def overrides(case):
    """`--NAME` is short for `native.megatron.NAME`."""
    words = (word if "=" in word else f"{word}=true" for word in case.split())
    return [*QWEN, *(word.replace("--", "native.megatron.", 1) for word in words)]


REFUSED_BY_MEGATRON = [
    ("--fp16", "conflict"),
    ("--overlap-param-gather", "conflict"),
    ("--async-save", "conflict"),
    ("--tp-comm-overlap", "conflict"),
    ("--fp8-param-gather", "conflict"),
    ("--fp8-format=hybrid --first-last-layers-bf16", "conflict"),
    ("--fp8-format=hybrid --fp8-recipe=tensorwise --fp8-param-gather optim.offload=true", "conflict"),
    ("--recompute-granularity=full --cuda-graph-impl=false", "conflict"),
    ("--recompute-granularity=selective --recompute-num-layers=1", "conflict"),
    ("--optimizer=sgd optim.offload=true", "conflict"),
    ("--min-lr=0.1", "conflict"),
    ("--rl-generation-lag=1", "conflict"),
    ("--rl-generation-lag=-2", "bad-value"),
    ("--rl-submission-granularity=G", "conflict"),
    ("--rl-use-sequence-packing optim.micro_batch_size=2", "unsupported"),
    ("--rl-kv-cache-management-mode=offload", "conflict"),
    ("--rl-offload-inference-model-weights --rl-inference-model-unified-memory-level=1", "conflict"),
    ("--inference-dynamic-batching-num-cuda-graphs=0", "bad-value"),
    ("--log-memory-interval=15", "conflict"),
    ("--eval-global-batch-size=3", "conflict"),
    ("--data-path=/data", "conflict"),
    ("--moe-paged-stash", "conflict"),
    ("--expert-tensor-parallel-size=3", "layout-not-divisible"),
    ("--num-layers-per-virtual-pipeline-stage=5 model.parallel.pipeline=2", "layout-not-divisible"),
    ("--account-for-loss-in-pipeline-split model.parallel.pipeline=2", "layout-not-divisible"),
    ("model.parallel.context=3 rollout.max_prompt_tokens=512", "layout-not-divisible"),
    ("model.recompute=true", "recompute-with-cuda-graphs"),
    ("--sequence-paralel", "unknown-key"),
    ("--log_interval=5", "unknown-key"),
    ("--grpo-group-sise=4", "unknown-key"),
    ("--rl-offload-inference-model-weights-when-idle=false --initialize-socket-comms", "moved-key"),
    ("--log-interval=often", "bad-value"),
    ("--log-interval=[1,2]", "bad-value"),
    ("--ckpt-format=torch_dis", "bad-value"),
    ("--bf16=1", "bad-value"),
]

FAILING_LATER = [
    ("--wandb-project=p", "conflict"),
    ("--no-save-optim", "conflict"),
    ("--use-checkpoint-opt-param-scheduler", "conflict"),
    ("--use-distributed-optimizer=false optim.offload=true", "conflict"),
    ("--lr-warmup-init=0.1", "conflict"),
    ("--lr-decay-iters=8 optim.warmup_steps=2", "warmup-too-long"),
    ("--reset-attention-mask", "unsupported"),
    ("optim.micro_batch_size=2", "unsupported"),
    ("--inference-dynamic-batching-buffer-size-gb=0.1", "engine-cache"),
    ("--inference-dynamic-batching-max-requests=3 model.parallel.tensor=2", "engine-cache"),
    ("--rl-default-top-k=20", "ignored-key"),
    ("--rl-inference-pipeline-model-parallel-size=8", "layout-not-divisible"),
    ("--rl-inference-expert-model-parallel-size=2", "layout-not-divisible"),
    ("model.architecture.ffn_hidden_size=9730 model.parallel.tensor=4", "layout-not-divisible"),
    (f"{' '.join(MOE)} model.parallel.tensor=2 --sequence-parallel=false", "conflict"),
    (f"{' '.join(MOE)} algorithm.prompts_per_step=6 algorithm.minibatches=1", "batch-not-divisible"),
    (
        "--langrl-env-config=examples/rl/environment_configs/math.yaml algorithm.prompts_per_step=1 "
        "algorithm.minibatches=1",
        "too-few-prompts",
    ),
]

PROBABLY_NOT_MEANT = [
    ("--fp8-interval=1", "ignored-key"),
    ("--per-split-data-args-path=/blend.json", "ignored-key"),
    ("--fp8-recipe=tensorwise", "no-effect"),
    ("--min-lr=1e-8", "no-effect"),
    ("--moe-z-loss-coeff=0.1", "no-effect"),
    ("--rl-sequence-packing-algo=fifo", "no-effect"),
    ("--optimizer-offload-fraction=0.5", "no-effect"),
    ("--optimizer=sgd", "no-effect"),
    ("--async-save --use-persistent-ckpt-worker optim.offload=true", "async-save-with-offload"),
    ("--rl-offload-optimizer-during-inference optim.offload=true", "offload-undone"),
]


@pytest.mark.parametrize(("case", "code"), [*REFUSED_BY_MEGATRON, *FAILING_LATER])
def test_a_fault_is_an_error(case, code):
    assert fixed(code, *overrides(case)).level == "error"


@pytest.mark.parametrize(("case", "code"), PROBABLY_NOT_MEANT)
def test_what_is_probably_not_meant_still_runs(case, code):
    assert job(*overrides(case))
    assert fixed(code, *overrides(case)).level != "error"


@pytest.mark.slow
def test_megatron_agrees_on_each_fault_and_takes_each_fix():
    cases = [*REFUSED_BY_MEGATRON, *FAILING_LATER]
    faulty = [plan(*overrides(case)).runs[0].job for case, _ in cases]
    fixes = [[word for one in findings(*overrides(case), code=code) for word in one.fix] for case, code in cases]
    mended = [job(*overrides(case), *fix) for (case, _), fix in zip(cases, fixes, strict=True)]
    verdicts = megatron([*faulty, *mended])
    refused = [case for (case, _), verdict in zip(cases * 2, verdicts, strict=True) if "refused" in verdict]
    assert refused == [case for case, _ in REFUSED_BY_MEGATRON]


@pytest.mark.parametrize(
    ("case", "fix"),
    [
        ("--sequence-paralel", "sequence-parallel=true"),
        ("--log_interval=5", "log-interval=5"),
        ("--hybrid-context-parallel", "dynamic-context-parallel=true"),
        ("--ckpt-format=torch_dis", "ckpt-format=torch_dist"),
    ],
)
def test_a_wrong_name_or_choice_gets_the_right_one(case, fix):
    (found,) = findings(*overrides(case), level="error")
    assert list(found.fix)[-1] == f"native.megatron.{fix}"


def test_a_misspelt_flag_that_the_run_decides_names_the_runs_key():
    assert list(findings(*overrides("--grpo-group-sise=4"), level="error")[0].fix)[-1] == "algorithm.group_size=4"


@pytest.mark.parametrize("other", ["backend.entrypoint=my_train.py", "backend.version=0.22.0"])
def test_for_a_fork_or_another_version_an_unknown_flag_or_choice_is_a_note(other):
    planned = (*overrides("--my-flag=3"), other)
    assert "--my-flag" in job(*planned).command.args
    assert [found.level for found in findings(*planned, code="unverified-key")] == ["note"]


def test_a_flag_with_an_underscore_of_its_own_is_known():
    assert not findings(*overrides("--use-checkpoint-opt_param-scheduler optim.schedule=cosine"), level="error")


def test_a_sweep_of_a_flag_that_nothing_reads_is_inert():
    axis = "native.megatron.inference-max-requests"
    assert findings(*HEADLINE, f"{axis}=16,64", multirun=True, code="inert-axis")[0].keys == (axis,)
