"""vLLM refuses to start unless its cache holds one request of `max_model_len` tokens, in blocks of 16."""

import math

import pytest

from tests.helpers import ROOT, fixed, job, plan

pytestmark = pytest.mark.heavy

MODELS = sorted(file.stem for file in ROOT.glob("conf/model/*.yaml"))
ENVS = ("gsm8k", "dapo")
BLOCK, BF16 = 16, 2


def window(command):
    given = (int(arg.partition("=")[2]) for arg in command.args if arg.partition("=")[0].endswith(".max_model_len"))
    return next(given, None)


def vllms_demand(planned):
    """In bytes on one GPU, as its FullAttentionSpec counts them."""
    shape, gpus = planned.run.model.architecture, planned.run.rollout.engine_gpus
    tokens = math.ceil((window(planned.command) or shape.context_tokens) / BLOCK) * BLOCK
    head = shape.head_dim or shape.hidden_size // shape.attention_heads
    return tokens * shape.layers * 2 * max(shape.kv_heads // gpus, 1) * head * BF16


@pytest.mark.parametrize("backend", ["verl", "skyrl"])
@pytest.mark.parametrize("hardware", ["1x1l40s", "1x8h100", "4x8h100"])
def test_every_preset_that_plans_without_a_warning_has_room_for_the_cache(backend, hardware):
    checked = []
    for model in MODELS:
        for env in ENVS:
            planned = plan(f"model={model}", f"env={env}", f"backend={backend}", f"hardware={hardware}")
            if any(finding.level in ("error", "warning") for finding in planned.all_findings()):
                continue
            (run,) = planned.runs
            if run.memory:
                room = run.memory.engine_room - run.memory.generating["engine_weights"]
                assert vllms_demand(run.job) <= room - run.memory.generating["engine_workspace"], (model, env)
                checked.append(model)
    assert checked


@pytest.mark.parametrize("backend", ["verl", "skyrl"])
def test_the_engine_is_held_to_the_longest_sample_unless_that_is_beyond_the_model(backend):
    run = ("model=qwen3_4b", "env=gsm8k", f"backend={backend}", "rollout.max_prompt_tokens=100")
    assert window(job(*run, "rollout.max_response_tokens=23").command) == 123
    assert window(job(*run, "rollout.max_response_tokens=100000").command) is None


@pytest.mark.parametrize(
    "setting",
    ["native.skyrl.generator.inference_engine.engine_init_kwargs.max_model_len=40960", "backend.entrypoint=mine.train"],
)
def test_a_wider_window_counts_in_the_estimate(setting):
    run = ("model=qwen3_32b", "env=gsm8k", "backend=skyrl", "hardware=4x8h100")
    assert plan(*run).runs[0].memory.loads["engine"] < 1
    assert "engine" in fixed("memory", *run, setting).message
