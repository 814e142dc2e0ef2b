"""Planning for the user's own slime, and importing against it. The trees declare their flags as slime does."""

import os
import re
from pathlib import Path

import pytest

from rlrun.backends.slime.versions import V0_3_1
from tests.helpers import findings, job, megatron_flags, the_error, typed, write

RUN = ("model=qwen3_4b", "env=copy", "backend=slime", "hardware=1x8h100")
ARGUMENTS = "repo/slime/utils/arguments.py"
NEWER = ("num-gpus-per-node", "use-tis", "tis-clip", "tis-clip-low", "rollout-all-samples-process-path")
HOOKS = ("custom-eval-rollout-log-function-path", "custom-megatron-before-train-step-hook-path")
OWN = """
parser.add_argument("--advantage-estimator", choices=["grpo", "ppo", "ours"], default="grpo")
parser.add_argument("--kl-loss-type", choices=["kl", "k2", "low_var_kl"], default="kl")
parser.add_argument("--entropy-coef", type=float, default=0.01)
parser.add_argument("--rollout-max-response-len", type=int, default=1024)
parser.add_argument("--judge-num-gpus", type=int, default=0)
parser.add_argument("--wandb-host", default="one")
reset_arg(parser, "--lr", type=float, default=3e-6)
"""
SCRIPT = """
ray start --head --num-gpus 8
python3 train.py --hf-checkpoint /m --ref-load /c --prompt-data /d.jsonl --label-key label --rm-type math \\
  --num-rollout 10 --rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 256 \\
  --num-layers 2 --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 4 --vocab-size 512 --swiglu \\
  --disable-bias-linear --normalization RMSNorm --position-embedding-type rope --norm-epsilon 1e-6 \\
  --rotary-base 10000 \\
"""


def tree(without=(), more=""):
    """Write a slime with the recorded one's own flags, and return the overrides of a run on it."""
    own = Path(V0_3_1.keys_folder, "0.3.1.txt").read_text().partition("# Megatron's")[0]
    kinds = {"bool": "action='store_true'", "int": "type=int", "float": "type=float", "str": "type=str"}
    flags = [flag for flag in re.findall(r"(?m)^([\w-]+)\t(\S+)", own) if flag[0] not in without]
    declared = (f"parser.add_argument('--{name}', {kinds.get(kind, 'nargs=' + repr('+'))})\n" for name, kind in flags)
    write(ARGUMENTS, "".join(declared) + OWN + more)
    write("repo/slime/__init__.py", "open('imported', 'w')")
    write("repo/setup.py", 'setup(name="slime", version="0.1.0")')
    return (*RUN, typed("backend.checkout", str(write("repo/train.py", "").parent)))


def flags_of(*overrides):
    return megatron_flags(job(*overrides).command.args)


@pytest.fixture
def imported(rlrun):
    def call(words, script=SCRIPT):
        write("repo/.git/HEAD", "")
        result = rlrun("import", str(write("repo/train.sh", script + words)), "--force", "--json").json
        assert [found["message"] for found in result["findings"] if found["level"] == "error"] == []
        return result["runs"][0]["config"], megatron_flags(result["runs"][0]["args"])

    return call


def test_a_forks_own_flags_and_choices_are_known_without_running_it():
    run = (*tree(), "algorithm.baseline=native")
    given = (*run, "native.slime.advantage-estimator=ours", "native.slime.judge-num-gpus=2")
    assert (job(*given).run.backend.version, flags_of(*given)["advantage-estimator"]) == ("0.1.0", ["ours"])
    assert not findings(*given, code="unverified-key")
    assert "one of grpo, ppo, ours" in the_error(*run, "native.slime.advantage-estimator=theirs").message
    assert not list(Path().rglob("imported"))


def test_a_flag_that_the_tree_lacks_is_left_out_or_its_setting_is_refused():
    run = (*tree(without=(*NEWER, *HOOKS, "rollout-top-k")), "run.eval_every=5", "optim.warmup_steps=2")
    assert flags_of(*run).keys().isdisjoint((*NEWER, *HOOKS, "rollout-top-k"))
    assert findings(*run, code="failures-differ")
    assert "it has no --tis-clip" in the_error(*run, "algorithm.tis_cap=2").message
    assert "acts as if that were 8" in the_error(*run, "hardware.nodes=2", "hardware.gpus_per_node=4").message
    for flag in ("rollout-top-k=20", "tis-clip-low=0.5"):
        assert the_error(*run, f"native.slime.{flag}").code == "unknown-key"


def test_an_older_name_of_a_value_is_written():
    assert flags_of(*tree(), "algorithm.kl_beta=0.1", "algorithm.kl_estimator=k1")["kl-loss-type"] == ["kl"]


def test_a_switch_that_a_fork_has_always_on_cannot_be_asked_off():
    run = tree(more="parser.set_defaults(use_tis=True)")
    assert the_error(*run).keys == ("algorithm.tis_cap",)


def test_the_id_covers_the_defaults_that_may_decide_the_result():
    before = job(*tree()).id
    assert job(*tree(more="parser.add_argument('--wandb-host', default='other')")).id == before
    assert job(*tree(more="parser.add_argument('--judge-num-gpus', type=int, default=12)")).id != before


def test_the_flags_of_libraries_are_refused_only_once_they_are_read():
    run, theirs = tree(), ("native.slime.sglang-newer=1", "native.slime.newer-kernel=true")
    assert job(*run, *theirs, "native.slime.attention-backend=newer")
    names = [name for name in V0_3_1.table().names if not name.startswith(("sglang-", "router-"))]
    write("mlm/megatron/training/arguments.py", "".join(f"p.add_argument('--{name}', nargs='?')\n" for name in names))
    megatron = typed("site.megatron_checkout", str(write("mlm/megatron/training/__init__.py", "").parents[2]))
    assert the_error(*run, *theirs, megatron).keys == ("native.slime.newer-kernel",)


def test_an_entry_points_flags_are_read():
    run = (*tree(), "backend.entrypoint=ours/main.py")
    write("repo/ours/flags.py", "def add_our_arguments(parser):\n    parser.add_argument('--depth', type=int)")
    write("repo/ours/main.py", "from flags import add_our_arguments\nparse_args(add_our_arguments)")
    assert not findings(*run, "native.slime.depth=2", code="unverified-key")
    assert "a whole number" in the_error(*run, "native.slime.depth=deep").message


def test_a_rule_of_the_recorded_release_is_only_a_warning_on_another():
    assert the_error(*RUN, "native.slime.overlap-grad-reduce=true")
    assert job(*tree(), "native.slime.overlap-grad-reduce=true")
    assert the_error(*tree(), "native.slime.start-rollout-id=3")


def test_what_an_older_trees_code_cannot_do_is_refused():
    run = tree()
    write("repo/slime/backends/megatron_utils/model.py", 'load_checkpoint(model)\nprint(f"step {step}: {log_dict}")')
    write("repo/slime/rollout/rm_hub/__init__.py", 'if rm_type == "math": ...\nelif rm_type == "kernels": ...')
    assert the_error(*run).keys[0] == "model.megatron_checkpoint"
    run += ("model.megatron_checkpoint=/c",)
    printed = "\x1b[36m(MegatronTrainRayActor pid=7, ip=10.0.0.2)\x1b[0m rollout 3: {'rollout/raw_reward': 0.5}"
    assert re.search(job(*run).command.metrics[0].line, printed)["step"] == "3"
    native = (*run, "env=native", "env.train_data=/d.jsonl")
    assert not findings(*native, "native.slime.rm-type=kernels", code="unverified-value")
    assert "only math, kernels" in findings(*native, "native.slime.rm-type=f1", code="unverified-value")[0].message


def test_a_critic_with_gpus_of_its_own_needs_them_reserved():
    run = (*tree(more="parser.add_argument('--critic-num-nodes', type=int)"), "algorithm=ppo")
    assert the_error(*run).fix == ("hardware.reserved_gpus=4",)
    assert "custom-megatron-init-path" not in flags_of(*run, "hardware.reserved_gpus=4")


def test_an_import_writes_out_the_trees_own_defaults(imported):
    tree(without=NEWER)
    config, flags = imported("--colocate --sglang-mem-fraction-static 0.6")
    assert config["backend"]["checkout"] == os.path.abspath("repo")
    assert (config["algorithm"]["entropy_bonus"], config["optim"]["lr"]) == (0.01, 3e-6)
    assert (flags["rollout-max-response-len"], flags["sglang-mem-fraction-static"]) == (["1024"], ["0.6"])


@pytest.mark.parametrize(
    ("words", "hardware", "training"),
    [
        ("--actor-num-nodes 4 --actor-num-gpus-per-node 4 --rollout-num-gpus 16", (4, 8, 0), 16),
        ("--actor-num-nodes 1 --actor-num-gpus-per-node 4 --rollout-num-gpus 2 --judge-num-gpus 2", (1, 8, 2), 4),
        ("--actor-num-nodes 1 --actor-num-gpus-per-node 4 --rollout-num-gpus 2", (1, 8, 2), 4),
        ("--actor-num-nodes 2 --actor-num-gpus-per-node 8 --colocate", (2, 8, 0), 16),
    ],
)
def test_an_import_keeps_the_hardware(imported, words, hardware, training):
    tree()
    config, flags = imported(words)
    assert tuple(config["hardware"][key] for key in ("nodes", "gpus_per_node", "reserved_gpus")) == hardware
    assert int(flags["actor-num-nodes"][0]) * int(flags["actor-num-gpus-per-node"][0]) == training


def test_an_entry_script_may_be_outside_the_tree(imported):
    tree()
    outside = str(write("elsewhere/train.py", ""))
    config, _ = imported("--colocate", SCRIPT.replace("train.py", outside))
    assert (config["backend"]["checkout"], config["backend"]["entrypoint"]) == (os.path.abspath("repo"), outside)


def test_the_recorded_checkouts_give_the_run_that_the_recorded_table_does():
    checkout, megatron = (os.environ.get(name) for name in ("RLRUN_TEST_SLIME", "RLRUN_TEST_SLIME_MEGATRON"))
    if not (checkout and megatron):
        pytest.skip("RLRUN_TEST_SLIME and RLRUN_TEST_SLIME_MEGATRON do not name checkouts of slime and its Megatron")
    given = (*RUN, typed("backend.checkout", checkout), typed("site.megatron_checkout", megatron))
    read, recorded = job(*given), job(*RUN)
    assert (read.id, read.run.backend.version, read.command.args) == (recorded.id, "0.3.1", recorded.command.args)
    assert "your slime 0.3.1" in the_error(*given, "native.slime.no-such=1").message
