"""The estimate against arithmetic done by hand, and as the plan shows it."""

import re
from dataclasses import replace

import pytest

from rlrun.memory.estimate import estimate
from rlrun.memory.usage import EVERYTHING, Critic, Engine, Parallelism, Pass, State, Usage
from tests.helpers import HEADLINE, ROOT, TINY, plan

GIB = 2**30
NEMOTRON, QWEN3_8B = 56_324_350_464, 8_190_735_360
ONE_NODE = ("model=qwen3_8b", "hardware=1x8h100")


def memory(*overrides):
    return plan(*overrides).runs[0].memory


def state(found):
    return [found.training[part] for part in ("weights", "gradients", "optimizer")]


@pytest.mark.parametrize(("nodes", "pipeline", "gib"), [(2, 1, 78.7), (4, 1, 59.0), (8, 1, 49.2), (4, 2, 39.3)])
def test_megatron_holds_six_bytes_a_weight_and_shares_twelve(nodes, pipeline, gib):
    found = memory(*HEADLINE, "optim.offload=false", f"hardware.nodes={nodes}", f"model.parallel.pipeline={pipeline}")
    assert sum(state(found)) / GIB == pytest.approx(gib, rel=0.01)


def test_an_offloaded_optimiser_and_the_reference_are_on_the_host():
    found = memory(*HEADLINE)
    assert state(found) == [2 * NEMOTRON // 8, 4 * NEMOTRON // 8, 0]
    # Adam and its pinned gradients; the reference, and the policy while the reference scores.
    assert found.host_bytes == (12 + 4) * NEMOTRON // 2 + (2 + 2) * NEMOTRON
    assert found.checkpoint_bytes == 14 * NEMOTRON


def test_recomputation_keeps_one_input_a_layer():
    assert memory(*HEADLINE).training["activations"] == 118 * 12_000 * 8192 * 2 // 8
    assert 20 < memory(*HEADLINE, "model.recompute=false").training["activations"] / GIB < 30


def test_fsdp_shares_all_sixteen_bytes():
    assert sum(state(memory(*ONE_NODE))) == 16 * QWEN3_8B // 8
    group = "native.verl.actor_rollout_ref.actor.fsdp_config.fsdp_size=4"
    assert sum(state(memory(*ONE_NODE, group))) == 16 * QWEN3_8B // 4


def test_offload_lowers_the_peak_of_an_update_on_skyrl_but_not_on_verl():
    verl, skyrl = (memory(*ONE_NODE, f"backend={name}", "optim.offload=true") for name in ("verl", "skyrl"))
    assert (verl.training["optimizer"], verl.generating["optimizer"]) == (QWEN3_8B, 0)
    assert sum(state(skyrl)) == 0


def test_lora_trains_and_saves_only_its_adapters():
    found = memory("model=qwen3_8b", "backend=embedded", "hardware=1x1h100", "model.lora.rank=16")
    adapters = 43_646_976  # What peft prints for this model.
    assert found.trained_parameters == adapters
    assert state(found) == [2 * QWEN3_8B + 4 * adapters, 4 * adapters, 8 * adapters]
    assert found.checkpoint_bytes == 12 * adapters


def test_a_reference_is_held_only_for_a_kl():
    full = ("model=qwen3_8b", "backend=embedded", "hardware=1x1h100")
    assert memory(*full).training["reference"] == 0
    assert memory(*full, "algorithm.kl_beta=0.1").training["reference"] == 4 * QWEN3_8B
    assert memory(*full, "algorithm.kl_beta=0.1", "model.lora.rank=8").training["reference"] == 0


SHARDED = State(weights=4, gradients=4, optimizer=8, sharded=EVERYTHING)
PARKED = replace(SHARDED, parked=EVERYTHING)


@pytest.mark.parametrize(
    ("policy", "critic", "training", "generating", "host"),
    [
        (SHARDED, Critic(SHARDED), 16, 16, 0),
        (SHARDED, Critic(replace(SHARDED, reference=2, frees_gradients=True)), 16, 12, 0),
        (SHARDED, Critic(PARKED), 16, 0, 16),  # The policy stays while the critic is updated.
        (PARKED, Critic(PARKED), 0, 0, 16),
        (PARKED, Critic(replace(SHARDED, parked=frozenset({"optimizer"}))), 8, 8, 8),
        (SHARDED, Critic(replace(SHARDED, offloaded=EVERYTHING)), 0, 0, 16),
        (SHARDED, Critic(SHARDED, has_own_gpus=True), 0, 0, 0),
    ],
)
def test_a_critic_adds_these_bytes_a_weight(policy, critic, training, generating, host):
    layout = Parallelism.of(plan(*ONE_NODE).runs[0].job.run)
    alone = Usage(layout, policy, Pass(1024, 1024, 4), Engine(fraction=0.5), 1024)
    without, found = estimate(alone), estimate(replace(alone, critic=critic))
    assert found.training_bytes - without.training_bytes == found.training.get("critic", 0) == training * QWEN3_8B // 8
    assert found.generating_bytes - without.generating_bytes == generating * QWEN3_8B // 8
    assert found.host_bytes - without.host_bytes == host * QWEN3_8B
    assert found.checkpoint_bytes == 2 * 12 * QWEN3_8B


def test_an_evaluation_has_no_optimiser():
    assert state(memory("model=qwen3_8b", "backend=embedded", "hardware=1x1h100", "run.steps=0")) == [
        4 * QWEN3_8B,
        0,
        0,
    ]


def test_experts_that_are_spread_take_less_room():
    experts = 48 * 128 * 3 * 2048 * 768
    found = memory("model=qwen3_30b_a3b", "backend=slime", "model.parallel.expert=8")
    assert found.training["weights"] == 2 * (30_532_122_624 - experts + experts // 8)


def test_an_engine_needs_its_weights_and_one_sample_and_fills_its_share():
    found = memory(*ONE_NODE, "rollout.engine_gpus=2", "rollout.engine_memory_fraction=0.6")
    sample = 1536 * 36 * 2 * 8 * 128 * 2
    assert found.engine_need == QWEN3_8B + 2 * GIB + sample // 2
    assert sum(found.generating[part] for part in ("engine_weights", "engine_workspace", "kv_cache")) == 48 * GIB


def test_gpus_that_only_generate_hold_no_trainer():
    found = memory(*ONE_NODE, "backend=skyrl", "rollout.separate_gpus=4")
    assert sum(state(found)) == 16 * QWEN3_8B // 4
    assert "weights" not in found.generating


def test_a_hybrid_caches_only_its_attention_layers_and_a_state_for_the_others():
    sample = 12_000 * 10 * 2 * 8 * 128 * 2 + 54 * 16_384 * 256 * 4
    assert memory(*HEADLINE).engine_need == 2 * GIB + sample // 8


def test_a_sample_longer_than_the_budget_sets_the_pass():
    assert memory("experiment=coding_agent").pass_tokens == 131_072


def test_the_plan_shows_it_as_an_estimate_with_the_cost(train):
    text = train(*HEADLINE, "launcher.time=4h", "--dry-run").out
    for part in (
        "estimate in GiB",
        " of 80 a GPU",
        "of RAM a node",
        "734 a checkpoint",
        "weights 13.1",
        "1,280 GPU-hours in 20 allocations",
    ):
        assert part in text
    (run,) = train(*HEADLINE, "launcher.time=4h", "--dry-run", "--json").json["runs"]
    parts = run["memory"]["training_gib"]
    assert parts.pop("total") == pytest.approx(sum(parts.values()), abs=0.01)
    assert (run["memory"]["fits"], run["memory"]["gpu_gib"], run["gpu_hours"]) == (True, 80, 20 * 16 * 4)


def test_the_manuals_example_is_the_real_one(train):
    command, shown = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/memory.md").read_text(), re.DOTALL)
    printed = " ".join(train(*command.split()[1:]).out.split())
    for paragraph in shown.split("\n\n"):
        assert " ".join(paragraph.split()) in printed


def test_a_sweep_shows_its_fullest_run(train):
    sweep = ("-m", "model=qwen3_4b,qwen3_14b,qwen3_8b", "--dry-run")
    assert f"for the fullest run, {train(*sweep, '--json').json['runs'][1]['id']}" in train(*sweep).out


def test_points_that_differ_in_nothing_that_matters_share_one_estimate():
    estimate.cache_clear()
    runs = plan(*HEADLINE, "run.seed=range(1,9)", "optim.lr=1e-6,2e-6", multirun=True).runs
    assert (len(runs), estimate.cache_info().misses) == (16, 1)


def test_what_is_not_known_is_not_claimed(train):
    assert memory("model=qwen3_8b", "hardware=1gpu").fits is None
    assert memory("model=hf", "model.path=nobody/nothing") is None
    unread = train("model=hf", "model.path=nobody/nothing", "hardware=1x1h100", "--dry-run")
    assert "no estimate: no config.json" in unread.out
    assert "rough estimate" in train(*TINY, "--dry-run").out


@pytest.mark.parametrize("backend", ["embedded", "megatron", "skyrl", "slime", "verl"])
@pytest.mark.parametrize(
    "odd",
    [
        f"model.architecture.hidden_size={10**400}",
        f"model.architecture.layers={10**12}",
        "model.architecture.layer_pattern='|'",
        "hardware.gpu_memory_gib=1e-30",
        "hardware.gpu_memory_gib=1e308",
        "hardware.gpus_per_node=0",
        "algorithm.minibatches=100000",
        "rollout.separate_gpus=9",
        "rollout.max_total_tokens=1",
    ],
)
def test_odd_values_do_not_break_the_plan(backend, odd):
    assert len(plan("model=qwen3_8b", "hardware=1x1h100", f"backend={backend}", odd).runs) == 1


@pytest.mark.parametrize(("gib", "tokens"), [(24, 1024), (80, 4096), (180, 8192), (10_000, 16384)])
def test_the_embedded_trainers_passes_grow_with_the_gpu(gib, tokens):
    # Of 80 GiB, the weights and CUDA leave 63.7. Half of that holds 4,549 tokens of 7.2 MiB.
    lora = ("model=qwen3_8b", "backend=embedded", "hardware=1gpu", "model.lora.rank=16")
    lora += (f"hardware.gpu_memory_gib={gib}", "rollout.max_prompt_tokens=256", "rollout.max_response_tokens=512")
    assert memory(*lora).pass_tokens == tokens
    assert memory(*lora, "optim.micro_batch_tokens=3000").pass_tokens == 3000


@pytest.mark.parametrize("model", ["qwen3_0_6b", "qwen3_8b", "qwen3_27b"])
@pytest.mark.parametrize("shares", ["true", "false"])
def test_batches_that_were_sized_from_the_gpu_fit_it(model, shares):
    run = (f"model={model}", "backend=embedded", "hardware=1x1h100", "model.lora.rank=16", "model.parallel.tensor=1")
    large = ("algorithm.prompts_per_step=512", "rollout.max_prompt_tokens=200", "rollout.max_response_tokens=50")
    assert memory(*run, *large, "model.recompute=true", f"native.embedded.share_prefixes={shares}").fits
