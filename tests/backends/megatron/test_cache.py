"""The engine's cache, by the arithmetic of DynamicInferenceContext."""

import itertools

import pytest

from rlrun.backends.megatron import translate
from rlrun.config.catalog import Catalog
from tests.helpers import HEADLINE, fixed, job, megatron_flags, plan

pytestmark = pytest.mark.usefixtures("presets_are_read_once")

MIB = 2**20
REQUESTS = f"native.megatron.{translate.CACHE_REQUESTS}"


def test_the_headlines_engine_holds_every_request_that_it_admits():
    buffer = translate.engine_cache(job(*HEADLINE).run)
    # On a GPU: keys and values of 10 layers x 256 tokens x 128; 54 layers of 2,048 x 256 states and a window of 4.
    assert (buffer.block, buffer.state) == (1.25 * MIB, 54 * 2 * (2048 * 256 + (2048 + 2 * 256) * 4))
    assert buffer.blocks(None) == 363 - 1
    assert buffer.blocks(176) * 256 > 176 * 12_000


def test_left_to_itself_the_engine_would_give_its_buffer_to_states():
    assert "or 7 whole samples" in fixed("engine-cache", *HEADLINE, f"{REQUESTS}=false").message
    assert fixed("engine-cache", *HEADLINE, f"{REQUESTS}=376").level == "error"


def test_a_small_model_has_no_more_requests_than_a_pass_has_tokens():
    """Its 20 GiB are 18,204 blocks, and the engine would refuse a request for each."""
    given = megatron_flags(
        job("model=qwen2_5_3b", "backend=megatron", "model.parallel.tensor=2", "model.parallel.pipeline=4").command.args
    )
    assert given[translate.CACHE_REQUESTS] == ["16384"]


@pytest.mark.heavy
def test_every_preset_that_plans_without_a_warning_has_room_for_a_sample():
    models, checked = sorted({*Catalog().options("model")} - {"hf", "tiny"}), set()
    for model, env, tensor in itertools.product(models, ("gsm8k", "dapo"), (1, 8)):
        layout = ("hardware=2x8h100", f"model.parallel.tensor={tensor}")
        planned = plan(f"model={model}", f"env={env}", "backend=megatron", *layout)
        if any(finding.level in ("error", "warning") for finding in planned.all_findings()):
            continue
        given = {name: words[0] for name, words in megatron_flags(planned.runs[0].job.command.args).items() if words}
        pattern = given.get("hybrid-layer-pattern") or "*" * int(given["num-layers"])
        heads = max(int(given["num-query-groups"]) // tensor, 1)
        block = 2 * 2 * pattern.count("*") * 256 * heads * int(given["kv-channels"])
        states = int(given[translate.CACHE_REQUESTS]) * 55.1 * MIB if "M" in pattern else 0
        blocks = (float(given[translate.CACHE_SIZE]) * 2**30 - states) // block - 1
        assert blocks * 256 >= int(given["seq-length"]), planned.runs[0].job.overrides
        assert int(given.get(translate.CACHE_REQUESTS, blocks)) <= 16_384
        checked.add(model)
    assert checked >= {*models} - {"qwen3_27b", "smollm2_135m", "llama3_1_70b", "qwen3_30b_a3b"}
