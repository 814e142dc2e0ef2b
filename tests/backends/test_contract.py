"""What holds for every backend: its files, its support table, its settings and its native keys."""

import ast
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from rlrun import backends
from rlrun.backends.base import Facts
from rlrun.backends.native.conditions import Condition
from rlrun.backends.support import VOCABULARY, named_values
from rlrun.config import keys
from rlrun.config.overrides import assignment, format_value, removal
from rlrun.findings import shell_words
from tests.helpers import AWKWARD, HEADLINE, findings, fixed, job, plan, write

pytestmark = pytest.mark.usefixtures("presets_are_read_once")

SOURCE = Path(backends.__file__).parents[1]
SKELETON = {
    *("__init__.py", "backend.py", "versions.py", "translate.py", "importing.py", "support.py", "checks.py"),
    *("native.py", "env.py", "metrics.py", "checkpoints.py", "memory.py", "keys", "adapter", "codes.toml"),
}
OWN_FILES = {
    "slime": {"coding_agent.py"},
    "embedded": {"batches.py", "options.py"},
    "mcore": {"trainer.py"},
    "verl": {"lengths.py", "placement.py"},
}
BACKENDS = ("verl", "skyrl", "megatron", "slime")
VERL, SKYRL = "actor_rollout_ref", "generator.inference_engine"


def each(*names):
    return dict(zip(BACKENDS, names, strict=True))


SWITCH = each(f"{VERL}.rollout.enforce_eager", f"{SKYRL}.enforce_eager", "log-params-norm", "balance-data")
COUNT = each(f"{VERL}.rollout.max_num_seqs", f"{SKYRL}.max_num_seqs", "log-interval", "log-probs-chunk-size")
CLAMP = each(
    f"{VERL}.actor.clip_ratio_high", "trainer.algorithm.eps_clip_high", "grpo-clamp-eps-upper", "eps-clip-high"
)
MOVED = each("ray_init.timeline_json_file", "generator.model_name", "env-config", "agent-rollout-buffer-url")
NEVER_READ = each("data.truncation", "trainer.algorithm.value_head_prefix", "data-args-path", "http-proxy")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


def run_on(backend):
    return ("model=qwen3_4b", "env=gsm8k", "hardware=1x8h100", f"backend={backend}")


@pytest.mark.parametrize(
    ("names", "given", "level", "code", "fix"),
    [
        (SWITCH, "{}x=true", "error", "unknown-key", "~{}x {}=true"),
        (SWITCH, "{}x=false", "error", "unknown-key", "~{}x {}=false"),
        (CLAMP, "{}x=0.3", "error", "unknown-key", "~{}x algorithm.clamp_eps_upper=0.3"),
        (CLAMP, "{}=0.3", "error", "native-key-taken", "~{} algorithm.clamp_eps_upper=0.3"),
        (CLAMP, "{}=abc", "error", "native-key-taken", "~{}"),
        (SWITCH, "{}=flase", "error", "bad-value", "{}=false"),
        (SWITCH, "{}=no", "error", "bad-value", "{}=false"),
        (COUNT, "{}=64.0", "error", "bad-value", "{}=64"),
        (COUNT, "{}=many", "error", "bad-value", "~{}"),
        (MOVED, "{}=text", "error", "moved-key", None),
        (NEVER_READ, "{}=text", "warning", "ignored-key", None),
    ],
)
def test_a_mistake(backend, names, given, level, code, fix):
    key = f"native.{backend}.{names[backend]}"
    finding = fixed(code, *run_on(backend), given.replace("{}", key))
    assert finding.level == level
    assert fix is None or list(finding.fix) == fix.replace("{}", key).split()


@pytest.mark.parametrize("names", [{name: f"{key}x" for name, key in SWITCH.items()}, MOVED, NEVER_READ])
def test_an_entry_point_of_ones_own_may_read_any_key(backend, names):
    key = f"native.{backend}.{names[backend]}"
    found = findings(*run_on(backend), "backend.entrypoint=mine.py", f"{key}=text")
    assert {finding.level for finding in found if key in finding.keys} <= {"note"}


@pytest.mark.parametrize(
    ("backend", "name", "value", "fix"),
    [
        ("skyrl", "trainer.algorithm.kl_loss_coef", 0.01, ["algorithm.kl_beta=0.01"]),
        ("skyrl", "trainer.policy_mini_batch_size", 2, []),
        ("megatron", "global-batch-size", 64, []),
        ("megatron", "model-temperature", 1.2, ["rollout.temperature=1.2"]),
    ],
)
def test_a_value_is_handed_over_only_where_it_means_the_same(backend, name, value, fix):
    key = f"native.{backend}.{name}"
    assert list(fixed("native-key-taken", *run_on(backend), f"{key}={value}").fix) == [f"~{key}", *fix]


@pytest.mark.parametrize("shell", [shell for shell in ("bash", "zsh") if shutil.which(shell)])
@pytest.mark.parametrize("value", [AWKWARD, "it's", "${left}", ["a b", "c"]])
def test_a_fix_comes_through_the_shell(shell, value):
    key, wrong = "native.verl.trainer.experiment_name", "native.verl.trainer.name"
    line = f"printf '%s\\n' {shell_words([removal(wrong), assignment(key, value)])}"
    words = subprocess.run([shell, "-fc" if shell == "zsh" else "-c", line], capture_output=True, text=True).stdout
    assert words.splitlines() == shlex.split(line)[2:]
    if "${" not in value:  # verl would resolve it again, which is refused.
        assert (
            job(*run_on("verl"), f"{wrong}=1", *words.splitlines()).run.native_args["trainer.experiment_name"] == value
        )


@pytest.mark.parametrize("backend", ["megatron", "slime"])
def test_leaving_a_flag_out_is_refused_only_if_the_run_writes_it(backend):
    assert not findings(*run_on(backend), f"native.{backend}.finetune=false", level="error")
    assert fixed("native-key-taken", *run_on(backend), f"native.{backend}.calculate-per-token-loss=false")


def test_a_misspelt_key_gets_the_same_sentence_everywhere():
    def sentence(backend):
        key, version = f"native.{backend}.{SWITCH[backend]}", backends.get(backend).versions[0]
        (found,) = findings(*run_on(backend), f"{key}x=true", level="error")
        return found.message.replace(key, "KEY").replace(version.table().title, "FRAMEWORK")

    (only,) = set(map(sentence, BACKENDS))
    assert only.startswith("KEYx is not a key of FRAMEWORK. Did you mean KEY?")


def test_an_engine_that_does_not_divide_gets_the_same_sentence_everywhere():
    found = [fixed("layout-not-divisible", *run_on(backend), "rollout.engine_gpus=3") for backend in BACKENDS]
    assert {one.message for one in found} == {
        "rollout.engine_gpus=3 must divide the 8 GPUs that generate. Use rollout.engine_gpus=2."
    }


@pytest.mark.parametrize("name", [*backends.names(), "mcore"])
def test_a_backend_has_only_the_files_of_the_skeleton(name):
    files = {file.name for file in (SOURCE / "backends" / name).iterdir()} - {"__pycache__"}
    assert files - SKELETON == OWN_FILES.get(name, set())


@pytest.mark.parametrize("name", backends.names())
def test_a_backend_accounts_for_the_whole_vocabulary(name):
    for table in backends.get(name).support.values():
        assert table.keys() >= set(VOCABULARY)
        assert all(cell.note for cell in table.values() if cell.level == "differs")


def test_a_rule_names_only_real_keys(backend):
    framework, known = backends.get(backend), set(keys.FIELDS)
    for version in framework.versions:
        for engine in version.engines:
            table = version.table(engine)
            known |= {*table.names, *version.known_keys}
    options = ("algorithm.kl_beta=0.01", "rollout.separate_gpus=4", f"native.{backend}.{SWITCH[backend]}=true")
    named = set()
    for entrypoint in ("null", "mine.py"):
        run = plan(*run_on(backend), *options, f"backend.entrypoint={entrypoint}").runs[0].job.run
        config = framework.effective_config(run, Facts(1, None, {}))
        for rule in framework.native.rules(config):
            parts = [rule.when.subject, *rule.when.others]
            parts += [one for value in rule[1:] if isinstance(value, tuple) for one in value]
            named |= {part.key for part in parts if isinstance(part, Condition)}
    sections = {name for name in named if config.table.is_section(name.removesuffix(".*"))}
    unknown = {name for name in named - known - sections if not config.table.find(name)}
    assert len(named) > 10
    assert unknown == ({"save-params-interval"} if backend == "slime" else set())  # Its Megatron is older.


def test_every_run_key_that_the_source_names_is_real():
    """Settings and findings name keys as strings. verl has a section `algorithm` too."""
    sections = "|".join({key.partition(".")[0] for key in keys.FIELDS})
    verl = backends.get("verl").versions[0].table()
    named = set()
    for file in SOURCE.rglob("*.py"):
        tree = ast.parse(file.read_text())
        pieces = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
        texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in pieces)
        shaped = {text for text in texts if re.fullmatch(rf"({sections})(\.[a-z_0-9]*[a-z0-9])+", str(text))}
        if "verl" in file.parts:
            shaped = {key for key in shaped if not is_verls(key, verl)}
        if "adapter" not in file.parts:
            named |= shaped
    assert len(named) > 100
    assert {key for key in named if not (keys.is_known(key) or keys.is_section(key))} == NOT_KEYS


def is_verls(key, table):
    is_removed = key.startswith(("algorithm.rollout_is", "algorithm.rollout_correction"))
    return is_removed or table.find(key) or table.find(f"actor_rollout_ref.{key}")


NOT_KEYS = {"backend.defaults", "run.json", "run.sh", "run.dir", "model.safetensors"}
VERSIONS = [
    (name, version) for name in backends.names() if name != "embedded" for version in backends.get(name).support
]
ARCHITECTURE = {key for key in keys.FIELDS if key.startswith("model.architecture.")}
SECTIONS = ("algorithm.", "rollout.", "optim.", "model.", "run.", "env.shuffle", "backend.engine")
LABELS = {"algorithm.name", "model.name", "run.name"}
OF_RLRUN = {"run.secrets", "run.silence", "run.init_from", "run.keep_best", "run.save_samples"}
SETTINGS = {key for key in keys.FIELDS if key.startswith(SECTIONS)} - ARCHITECTURE - LABELS - OF_RLRUN
# slime keeps every checkpoint. Its penalty is in the frozen reward: see slime/test_adapter.py.
MET_ANYWAY = {"slime": {"run.keep_every", "algorithm.overlong_fraction", "algorithm.overlong_penalty"}}
SWITCHED_ON_BY = {
    "algorithm.kl_estimator": "algorithm.kl_beta=0.01",
    "algorithm.overlong_penalty": "algorithm.overlong_fraction=0.25",
    "rollout.eval_top_p": "rollout.eval_temperature=1",
    "rollout.eval_samples": "rollout.eval_temperature=1",
}
IN_PLACE_OF_NULL = {
    "rollout.engine_memory_fraction": 0.55,
    "rollout.max_total_tokens": 1280,
    "rollout.thinking": True,
    "rollout.stop": ["END"],
    "rollout.chat_template_kwargs": {"effort": "low"},
    "model.architecture.rope_fraction": 0.5,
}


def other_values(key, value):
    if named_values(key):
        return [choice for choice in named_values(key) if choice != value]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2 + 1 if isinstance(value, int) else value * 0.5 + 0.01]
    return [IN_PLACE_OF_NULL.get(key, 64)]


def pruning_keys(run):
    """Those that the supervisor applies."""
    layout = backends.get(run.backend.name).checkpoint_layout(run)
    return {"run.keep_checkpoints", "run.keep_every"} if layout and layout.pruned_by_rlrun else set()


def is_dropped(base, key):
    """Each named value needs a command of its own, or a finding. One of them may be what null stands for."""
    base = [*base, *SWITCHED_ON_BY.get(key, "").split()]
    before = plan(*base).runs[0].job

    def command(planned):
        words = [*planned.command.argv, *planned.command.variables.values()]
        return tuple(word.replace(planned.id, "") for word in words)

    commands = [] if before.run.value(key) is None and named_values(key) else [command(before)]
    for value in other_values(key, before.run.value(key)):
        (after,) = plan(*base, f"{key}={format_value(value)}").runs
        if not any(key in finding.keys for finding in after.findings):
            commands.append(command(after.job))
    return len(set(commands)) < len(commands)


@pytest.mark.heavy
@pytest.mark.parametrize(("backend", "version"), VERSIONS)
def test_no_setting_is_dropped(backend, version):
    base = ["model=qwen3_4b", "hardware=2x8h100", f"backend={backend}", f"backend.version={format_value(version)}"]
    if findings(*base, code="unsupported"):  # The oldest releases take no reward of rlrun's.
        base.append("env=native")
    if backends.get(backend).support_for(version)["run.steps"].level == "unsupported":
        base.append("run.epochs=1")
    sources = {key for argument in job(*base).command.arguments for key in argument.keys}
    # Where the framework builds the model from its config.json, the description only serves the checks.
    described = ARCHITECTURE - {"model.architecture.parameters", "model.architecture.context_tokens"}
    settings = SETTINGS | described if sources & ARCHITECTURE else SETTINGS
    settings = settings - pruning_keys(job(*base).run)
    assert [key for key in sorted(settings - MET_ANYWAY.get(backend, set())) if is_dropped(base, key)] == []


def test_nor_on_the_headline():
    assert [key for key in sorted(SETTINGS - pruning_keys(job(*HEADLINE).run)) if is_dropped(HEADLINE, key)] == []


@pytest.mark.parametrize(("backend", "name"), [("verl", "data.train_files"), ("skyrl", "data.train_data")])
def test_a_native_key_may_list_the_files_that_the_run_does_not_name(backend, name):
    first, second = write("a.jsonl", "{}"), write("b.jsonl", "{}")
    listed = f"[{first},{second}]"
    overrides = ("model=qwen3_4b", "env=native", f"backend={backend}", f"native.{backend}.{name}={listed}")
    planned = job(*overrides)
    assert [word for word in planned.command.args if word.startswith(f"{name}=")] == [f"{name}={listed}"]
    assert not [finding for finding in findings(*overrides) if "env.train_data" in finding.keys]
    assert findings(*overrides, f"env.train_data={first}", code="native-key-taken")
    second.write_text("{ }")
    assert job(*overrides).id != planned.id
    second.unlink()
    assert any(str(second) in finding.message for finding in findings(*overrides, level="needs"))
