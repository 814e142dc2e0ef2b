"""One mistake in a native key gets the same code, level and fix on every backend."""

import shlex
import shutil
import subprocess

import pytest

from rlrun.backends.fixes import assignment, removal
from tests.helpers import AWKWARD, findings, fixed, job, pasted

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
    assert fix is None or pasted(finding) == fix.replace("{}", key).split()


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
    assert pasted(fixed("native-key-taken", *run_on(backend), f"{key}={value}")) == [f"~{key}", *fix]


@pytest.mark.parametrize("shell", [shell for shell in ("bash", "zsh") if shutil.which(shell)])
@pytest.mark.parametrize("value", [AWKWARD, "it's", "${left}", ["a b", "c"]])
def test_a_fix_comes_through_the_shell(shell, value):
    key, wrong = "native.verl.trainer.experiment_name", "native.verl.trainer.name"
    line = f"printf '%s\\n' {removal(wrong)} {assignment(key, value)}"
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
