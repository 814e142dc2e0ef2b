import json
from pathlib import Path

import pytest

from tests.helpers import AWKWARD, findings, job, megatron_flags, numbers_as_numbers, the_error, write, write_site

AGENT = "experiment=coding_agent"
SCRIPT = json.loads(Path(__file__).with_name("coding_agent.json").read_text())
SCRIPT_INPUTS = {
    "HF_CHECKPOINT": "/models/Qwen3.8-27B",
    "DATA_ROOT": "/data/mimo",
    "MEGATRON_DIR": "/opt/Megatron-LM",
    "SOCKET_IFNAME": "eth0",
    "SUNABAKO_CLUSTER": "/config/cluster.json",
    "SLIME_AGENT_CC_NATIVE_TARBALL": "/config/cc.tgz",
    "SLIME_AGENT_CODEX_NATIVE_TARBALL": "/config/codex.tgz",
}
SCRIPT_RUN_ROOT = "/runs/exp"

SAVING_AND_RESUMING = {
    # The script saves nothing, and loads the model at every start.
    "save": ["/runs/exp/checkpoints"],
    "save-interval": [200],
    "load": ["/runs/exp/checkpoints"],
    "ref-load": ["/models/Qwen3.8-27B"],
    # A checkpoint of --no-save-optim loads only so. On a first start slime sets this itself.
    "no-load-optim": [],
    # Lets a longer run load a shorter one's checkpoint.
    "override-opt-param-scheduler": [],
}
LOGGING = {
    "custom-rollout-log-function-path": ["rlrun_slime_samples.record"],
    "rollout-all-samples-process-path": ["rlrun_slime_samples.note_drawn"],
}
DEFAULTS_WRITTEN_OUT = {
    "eps-clip": [0.2],
    "eps-clip-high": [0.2],
    "adam-eps": [1e-8],
    "clip-grad": [1],
    "lr-warmup-iters": [0],
    "min-lr": [0],
    "rollout-top-k": [-1],
    "expert-model-parallel-size": [1],
    "seed": [1234],
    "rollout-seed": [42],
}


@pytest.fixture
def from_env(monkeypatch):
    """The job that these variables give, with its folder under the script's name for it."""

    def call(**variables):
        for name, text in (SCRIPT_INPUTS | variables).items():
            monkeypatch.setenv(name, text)
        planned = job(AGENT, "backend.checkout=/opt/slime", from_env=True)

        def moved(text):
            return text.replace(str(planned.directory), SCRIPT_RUN_ROOT)

        flags = numbers_as_numbers(megatron_flags(map(moved, planned.command.args)))
        return flags, {name: moved(text) for name, text in planned.command.variables.items()}

    for name in ("GOMAXPROCS", "RAY_ADDRESS", "WANDB_PROJECT", "WANDB_NAME", "WANDB_ENTITY"):
        monkeypatch.delenv(name, raising=False)
    return call


def test_the_preset_is_the_launch_script(from_env):
    flags, variables = from_env()
    assert flags == numbers_as_numbers(SCRIPT["flags"] | SAVING_AND_RESUMING | LOGGING | DEFAULTS_WRITTEN_OUT)
    assert "PROBLEM_STATEMENT.md" in variables.pop("SWE_CC_PROMPT")  # It is worded anew.
    assert " - (rollout|step" in variables.pop("RAY_DEDUP_LOGS_ALLOW_REGEX")  # Its metrics are read from the log.
    with_adapter = f"{SCRIPT['variables']['PYTHONPATH']}:{SCRIPT_RUN_ROOT}/env"
    assert variables == SCRIPT["variables"] | {"PYTHONPATH": with_adapter}


def test_a_site_file_gives_the_same_run_on_any_site():
    before = job(AGENT)
    write_site("""
        backends:
          slime: {checkout: /opt/slime, data: {coding_agent: {train_data: /data/other.jsonl}}}
        models:
          qwen3_27b: {path: /models/27b}
        values: {megatron_checkout: /m, coding_agent_data: /data, sandbox_cluster: /c.json, network_interface: ib0}
    """)
    after = job(AGENT)
    assert after.id == before.id
    assert after.command.variables["NCCL_SOCKET_IFNAME"] == "ib0"
    assert megatron_flags(after.command.args)["prompt-data"] == ["/data/other.jsonl"]
    assert not findings(AGENT, code="missing-site-value")


def test_the_env_is_part_of_the_id_and_the_machine_is_not():
    usual = job(AGENT).id
    assert job(AGENT, "env.variables.SWE_AGENT=codex").id != usual
    assert job(AGENT, "backend.variables.ADAPTER_PORT=8000").id == usual


def test_the_newer_flags_are_a_note_and_in_the_recorded_version_errors():
    (unverified,) = findings(AGENT, level="note", code="unverified-key")
    refused = findings(AGENT, "backend.version=0.3.1", level="error", code="unknown-key")
    assert len(unverified.keys) == 7
    assert {finding.keys[0] for finding in refused} == set(unverified.keys)


def test_score_centering_leaves_the_clamp_without_effect_at_any_minibatches():
    (found,) = findings(AGENT, "algorithm.minibatches=4", code="clamp-has-no-effect")
    assert "REINFORCE" in found.message
    assert not findings(AGENT, "algorithm.minibatches=4", "~native.slime.use-score-centering", code=found.code)
    assert "use-score-centering" in the_error(AGENT, "algorithm.policy_loss=gspo").message


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SAMPLES_PER_PROMPT": "4"}, {"n-samples-per-prompt": [4], "global-batch-size": [32]}),
        ({"SAVE_INTERVAL": "20"}, {"save-interval": [20]}),
        ({"SAVE_INTERVAL": "0", "ENABLE_HICACHE": "1", "ROLLOUT_DATA_TRANSPORT": "straw"}, {}),
        ({"ACTOR_NUM_NODES": "6"}, {"actor-num-nodes": [6]}),
        ({"ROLLOUT_NUM_GPUS": "16"}, {"rollout-num-gpus": [16]}),
        (
            {"ACTOR_NUM_NODES": "6", "GPUS_PER_NODE": "4"},
            {"actor-num-nodes": [6], "actor-num-gpus-per-node": [4], "num-gpus-per-node": [4]},
        ),
        ({"MAX_RUNNING_REQUESTS": "9"}, {"sglang-max-running-requests": [9]}),
        ({"ROLLOUT_STORAGE_DECLARATION": AWKWARD}, {"rollout-storage-declaration": [AWKWARD]}),
        (
            {"ENABLE_HICACHE": "0", "HICACHE_RATIO": "3"},
            {name: None for name in SCRIPT["flags"] if "hicache" in name or "hierarchical" in name},
        ),
        (
            {"ROLLOUT_DATA_TRANSPORT": "nixl"},
            {"rollout-data-transport": ["nixl"]}
            | dict.fromkeys(["rollout-data-dir", "rollout-queue-online-gc", "rollout-storage-profile"]),
        ),
        (
            {"WANDB_PROJECT": "demo", "WANDB_NAME": "first try"},
            {"use-wandb": [], "wandb-project": ["demo"], "wandb-group": ["first try"]}
            | {"disable-wandb-random-suffix": [], "wandb-dir": [SCRIPT_RUN_ROOT]},
        ),
    ],
)
def test_a_variable_changes_the_flags_that_it_changes_in_the_script(from_env, variables, expected):
    (before, _), (after, _) = from_env(), from_env(**variables)
    assert {name: after.get(name) for name in before | after if before.get(name) != after.get(name)} == expected


def test_the_agents_limits_follow_the_context_length_and_take_extra_variables(from_env):
    extra = {"MAX_THINKING_TOKENS": "1024", "NOTE": AWKWARD + "${x}"}
    flags, variables = from_env(MAX_CONTEXT_LEN="65536", SLIME_AGENT_CC_EXTRA_ENVS=json.dumps(extra))
    assert flags["sglang-context-length"] == flags["rollout-max-context-len"] == [65536]
    assert variables["SLIME_AGENT_CODEX_COMPACT_TOKEN_LIMIT"] == "45875"
    usual = json.loads(SCRIPT["variables"]["SLIME_AGENT_CC_EXTRA_ENVS"])
    assert (
        json.loads(variables["SLIME_AGENT_CC_EXTRA_ENVS"])
        == usual | {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536"} | extra
    )


def with_inputs(prompts, *overrides, **archives):
    """What is found wrong with the agent's inputs."""
    data = write("data/images.json", "{}").parent
    (data / "train-mixed.jsonl").write_bytes(prompts)
    site = [f"site.coding_agent_data={data}", f"site.sandbox_cluster={write('cluster.json', '{}')}"]
    site += [f"backend.variables.SLIME_AGENT_{name}_TARBALL={write(name, text)}" for name, text in archives.items()]
    inputs = ("env.", "backend.variables.")
    found = findings(AGENT, *site, *overrides)
    return [each for each in found if each.level != "note" and any(key.startswith(inputs) for key in each.keys)]


CODEX = b'{"metadata": {"agent": "codex"}}\n'


@pytest.mark.parametrize(
    ("prompts", "archives"),
    [
        (b"{}", {"CC_NATIVE": "x"}),
        (b"\r\n{}\r\n  \r\n" + CODEX, {"CC_NATIVE": "x", "CODEX_NATIVE": "x"}),
        (CODEX, {"NODE": "x", "CODEX": "x", "CC_NATIVE": ""}),
    ],
)
def test_only_the_archives_of_the_agents_in_use_are_needed(prompts, archives):
    assert with_inputs(prompts, **archives) == []


@pytest.mark.parametrize(
    ("prompts", "archives", "level", "words"),
    [
        (b"", {}, "error", "has no rows"),
        (b"\n\n", {}, "error", "has no rows"),
        (b"{}\n\n{oops}\n", {}, "error", "train-mixed.jsonl, line 3, is not JSON"),
        (b"{}\nnull\n", {}, "error", "line 2, is not an object"),
        (b'{"a": "\xe9"}', {}, "error", "line 1, is not UTF-8"),
        (b'{"metadata": "codex"}', {}, "error", "line 1, has a metadata that is not an object"),
        (b'{}\n{"metadata": {"agent": "claude"}}', {}, "error", "line 2, names the agent claude"),
        (b"{}\n" + CODEX, {"CC_NATIVE": "x"}, "needs", "line 2, asks for the agent codex"),
        (CODEX, {"CODEX": "x"}, "needs", "SLIME_AGENT_NODE_TARBALL, the archive of Node, is not set"),
        (CODEX, {"CODEX_NATIVE": "", "NODE": "x", "CODEX": "x"}, "needs", "CODEX_NATIVE, which is empty"),
        (b"\xef\xbb\xbf" + CODEX, {"CODEX_NATIVE": "x"}, "warning", "byte order mark"),
    ],
)
def test_a_bad_input_is_named_with_its_line(prompts, archives, level, words):
    (found,) = with_inputs(prompts, **archives)
    assert found.level == level
    assert words in found.message


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("env.variables.SWE_AGENT=codx", "env.variables.SWE_AGENT, which is codx"),
        ("env.variables.SLIME_AGENT_CC_EXTRA_ENVS=A=1", "is not JSON"),
        ("env.variables.SLIME_AGENT_CC_EXTRA_ENVS=1", "is not an object"),
        ("site.sandbox_cluster=/nowhere.json", "/nowhere.json, which is not a file"),
        ("~backend.variables.SUNABAKO_IMAGES", "the list of sandbox images, is not set"),
    ],
)
def test_a_bad_variable_is_named(override, words):
    (found,) = with_inputs(b"{}", override, CC_NATIVE="x")
    assert words in found.message
