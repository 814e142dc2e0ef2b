"""`rlrun doctor` and `--deep` on the real megatron-core."""

import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlrun import backends
from tests.backends.megatron.rig import MEGATRON, flags_of_the_package, require_megatron
from tests.helpers import findings, write, write_site

pytestmark = pytest.mark.heavy

QWEN = ("model=qwen3_4b", "backend=megatron")
FORKS_FLAGS = """
    import faulthandler

    faulthandler.enable()  # As Megatron-LM does.

    def add_inference_args(parser):
        parser.add_argument("--fork-reward-scale", type=float)
        return parser
"""


@pytest.fixture
def fork():
    """A checkout that has the real package, and a flag of its own."""
    require_megatron()
    checkout = write("fork/train_rl.py", "").parent
    write(checkout / "megatron/inference/utils.py", FORKS_FLAGS)
    for package in ("core", "training"):
        (checkout / "megatron" / package).symlink_to(MEGATRON / "megatron" / package)
    write_site(f"backends: {{megatron: {{python: {sys.executable}, checkout: {checkout}}}}}")
    return checkout


def test_doctor_reads_a_forks_flags_and_planning_uses_them(fork, rlrun):
    own = "native.megatron.fork-reward-scale"
    assert findings(*QWEN, f"{own}=2", code="unknown-key")
    assert "0.21.0" in rlrun("doctor", "megatron").out

    assert not findings(*QWEN, f"{own}=2", level="error")
    assert "your Megatron 0.21.0 it takes a number" in findings(*QWEN, f"{own}=big", code="bad-value")[0].message
    assert f" {own}=2." in findings(*QWEN, f"{own}s=2", code="unknown-key")[0].message

    (kept,) = Path("cache").rglob("megatron-*.json")
    read = json.loads(kept.read_text())["tables"]["any"]
    expected = {name: entry[:3] for name, entry in flags_of_the_package().items()}
    assert read == {"fork-reward-scale": ["float", None, []], **expected}


def test_doctor_names_the_hooks_that_a_checkout_has_no_target_for(fork, rlrun):
    write(fork / "megatron/rl/rl_utils.py", "def get_environment_rollouts(): ...")
    said = rlrun("doctor", "megatron").out
    assert "megatron.rl.rl_utils:evaluate_and_print_results_rl" in said
    assert "get_environment_rollouts" not in said
    assert "megatron.core" not in said  # 0.21.0 has all of those.


def test_deep_finds_what_only_megatron_knows_in_each_run_of_a_sweep(fork, train):
    axis = "native.megatron.recompute-modules=mlp,mlps,layernorm"
    runs = train("-m", *QWEN, "native.megatron.recompute-granularity=selective", axis, "--dry-run", "--deep", "--json")
    refusals = [
        [found["message"] for found in run["findings"] if found["code"] in ("refused-by-framework", "deep-not-run")]
        for run in runs.json["runs"]
    ]
    assert [len(messages) for messages in refusals] == [0, 1, 0]
    assert "mlps" in refusals[1][0]
    assert runs.status == 2


@pytest.fixture
def check_agents():
    file = backends.get("megatron").inspector.with_name("rlrun_megatron_agents_file.py")
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    write(f"lm/{module.REGISTRY}", "AGENT_REGISTRY = {'Maths': 'examples.rl.environments.maths:Maths'}")
    write("lm/examples/rl/environments/maths.py", "def __init__(self, format_reward=0, **others): ...")

    def check(text):
        write("lm/agents.yaml", text)
        return module.check(SimpleNamespace(langrl_env_config="agents.yaml", grpo_prompts_per_step=1), "lm")

    return check


AGENT = "- {agent_type: Maths, agent_args: {format_reward: 1}, weight: 1}\n"


def test_deep_reports_an_agents_argument_that_nothing_reads(check_agents):
    assert check_agents(AGENT + AGENT.replace("weight: 1", "weight: 0, evaluation_only: true")) == []
    (remark,) = check_agents(AGENT.replace("format_reward", "format_rewrad"))
    assert "format_rewrad" in remark


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (AGENT[2:], "must be a list"),
        (AGENT.replace(", weight: 1", ""), "each with"),
        (AGENT.replace("Maths", "my.module.Agent"), "has only Maths"),
        (AGENT * 2, "2 agents to train on"),
    ],
)
def test_deep_refuses_agents_that_would_fail_at_the_first_rollout(check_agents, text, why):
    with pytest.raises(ValueError, match=why):
        check_agents(text)
