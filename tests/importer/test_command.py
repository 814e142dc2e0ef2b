import importlib.util
import os
import random
import re
from pathlib import Path

import pytest
import yaml

from tests.helpers import findings, job, megatron_flags, plan, write, write_site
from tests.importer.examples import MEGATRON, SKYRL, SLIME, SLIME_MODEL, VERL

EXPERIMENT = Path("conf/experiment/train.yaml")
ACTOR = "actor_rollout_ref.actor"


@pytest.fixture
def imported(rlrun):
    def call(text, *arguments):
        write("models/small.sh", SLIME_MODEL)
        Path("train.sh").write_text(text)
        result = rlrun("import", "train.sh", "--force", "--json", *arguments)
        assert result.status == 0, result.out
        return result.json

    return call


@pytest.fixture
def refused(rlrun):
    def call(text, *arguments):
        Path("train.sh").write_text(text)
        result = rlrun("import", "train.sh", "--json", *arguments)
        assert (result.status, EXPERIMENT.exists()) == (2, False)
        return result.json["findings"][0]

    return call


def messages(result, code):
    return [finding["message"] for finding in result["findings"] if finding["code"] == code]


def differences(result, *verdicts):
    return {line["name"]: line for line in result["differences"] if line["verdict"] in (verdicts or [line["verdict"]])}


def own_differences(result):
    """Of the arguments that the script has."""
    return {name: line["verdict"] for name, line in differences(result).items() if line["place"]}


def test_verl(imported):
    result = imported(VERL, "--env", "LR=5e-6", "--", "trainer.total_epochs=7")
    assert (result["backend"], result["version"], own_differences(result)) == ("verl", "0.9.1", {})
    planned = job("experiment=train")
    run = planned.run
    assert (run.optim.lr, run.run.epochs, run.algorithm.minibatches, run.algorithm.kl_beta) == (5e-6, 7, 4, 0.01)
    # verl's defaults, and none of the presets'.
    assert (run.algorithm.dual_clip, run.optim.weight_decay, run.rollout.engine_gpus) == (3.0, 0.01, 2)
    assert run.variables["VLLM_USE_V1"] == "1"
    assert run.variables["PYTHONPATH"].startswith("/code/puzzles:")
    expected = {"trainer.experiment_name=puzzles-4b", "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=16"}
    assert expected <= set(planned.command.args)
    assert "dual_clip: 3.0  # verl's default." in EXPERIMENT.read_text()
    assert messages(result, "given-twice")[0].startswith("trainer.total_epochs is given as 3 (train.sh:30), then as 7")


def test_skyrl(imported):
    result = imported(SKYRL, "--backend-version", "0.4.0")
    assert (result["backend"], result["version"], own_differences(result)) == ("skyrl", "0.4.0", {})
    run = job("experiment=train").run
    assert (run.hardware.gpus, run.rollout.separate_gpus, run.optim.warmup_steps) == (8, 4, 2)
    assert (run.algorithm.kl_beta, run.algorithm.group_size, run.rollout.max_total_tokens) == (0.001, 5, 4096 + 1024)
    assert run.native_args["generator.sampling_params.stop"] == ["</sql>", "a: b"]
    assert run.native_args["data.val_data"] == ["/data/sql/dev.parquet", "/data/sql/hard.parquet"]


def test_slime(imported):
    result = imported(SLIME)
    assert own_differences(result) == {"--save": "run-folder", "--load": "run-folder"}
    planned = job("experiment=train")
    run, flags = planned.run, megatron_flags(planned.command.args)
    assert (run.algorithm.minibatches, run.optim.warmup_steps, run.model.architecture.family) == (4, 5, "qwen3")
    assert (run.optim.schedule, run.algorithm.loss_aggregation, run.algorithm.kl_estimator) == (
        "linear",
        "sequence_mean",
        "k1",
    )
    assert (flags["rollout-seed"], flags["input-key"], "apply-chat-template" in flags) == (["42"], ["question"], False)
    assert (run.variables["PYTHONPATH"], run.launcher.name) == ("/opt/Megatron-LM", "local")


def test_a_megatron_model_file(imported):
    result = imported(MEGATRON, "--env", "ENV_CONFIG=configs/gsm8k.yaml")
    assert "4096 (train.sh:11), then as 2048 (train.sh:17)" in messages(result, "given-twice")[0]
    assert messages(result, "not-a-flag")[0].startswith("--model-temperature is not")
    assert messages(result, "two-sequence-lengths")
    assert messages(result, "missing-source")[0].startswith("train.sh:3 sources")
    assert [(blank["key"], blank["place"]) for blank in result["to_fill"]] == [("site.checkpoint", "train.sh:13")]
    run = job("experiment=train", "site.checkpoint=/weights").run
    # Two passes are Megatron's default, so 400 updates of 32 samples are 50 rollouts of 128.
    assert (run.algorithm.group_size, run.algorithm.passes, run.run.steps, run.rollout.temperature) == (8, 2, 50, 0.7)
    assert "ENV_CONFIG unset" in messages(imported(MEGATRON), "decided-as-unset")[0]


@pytest.mark.parametrize(
    ("old", "new", "version"),
    [
        ("trainer.test_freq=10", "custom_reward_function.path=/code/reward.py", "0.8.0"),
        ("trainer.test_freq=10", "reward.custom_reward_function.path=/code/reward.py", "0.9.1"),
        ("trainer.test_freq=10", f"{ACTOR}.ppo_micro_batch_size=16", "0.7.1"),
    ],
)
def test_the_version_follows_the_keys(imported, old, new, version):
    assert imported(VERL.replace(old, new))["version"] == version
    assert imported(VERL.replace(old, new), "--backend-version", "0.9.1")["version"] == "0.9.1"


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["skyrl", "slime"])
def test_a_verl_script_moves(imported, rlrun, backend):
    imported(VERL, "--", "data.truncation=left")
    moved = ("experiment=train", f"backend={backend}")
    (deciding,) = findings(*moved, code="left-behind", level="error")
    (harmless,) = findings(*moved, code="left-behind", level="note")
    assert deciding.keys == ("native.verl.data.truncation",)
    assert "native.verl.actor_rollout_ref.ref.fsdp_config.param_offload" in harmless.keys
    assert job(*moved, allow_left_behind=True).run.algorithm == job("experiment=train").run.algorithm
    shown = rlrun("diff", "experiment=train", "--", *moved).out
    assert "backend.name" in shown
    assert "Only on B" in shown


@pytest.mark.parametrize("backend", ["skyrl", "slime"])
def test_an_ordinary_script_moves_as_it_is(imported, backend):
    imported(VERL, "--", "data.truncation=error", f"{ACTOR}.fsdp_config.grad_offload=False")
    moved = ("experiment=train", f"backend={backend}")
    assert not findings(*moved, code="left-behind", level="error")
    assert job(*moved).run.model.recompute


def test_verls_own_limit_on_a_response(imported):
    result = imported(VERL.replace("data.max_response_length", "actor_rollout_ref.rollout.response_length"))
    assert not differences(result, "lost", "changed")
    assert job("experiment=train").run.rollout.max_response_tokens == 2048


@pytest.mark.parametrize(("file", "shape"), [("qwen3-4B", ("qwen3", 36)), ("qwen3.5-27B", ("qwen3_5", 64))])
def test_a_model_file_that_is_not_here_names_a_preset(imported, file, shape):
    assert [blank["key"] for blank in imported(SLIME.replace("small.sh", f"{file}.sh"))["to_fill"]] == [
        "model.architecture"
    ]
    model = plan("experiment=train").runs[0].job.run.model
    assert (model.architecture.family, model.architecture.layers, model.path) == (*shape, "/models/small")


def test_nothing_is_run(imported):
    write("keep/me", "")
    acts = "touch a; echo x > b; mkdir c; rm -rf keep; X=$(touch d)`touch e`; cat <<E >f\n$(touch g)\nE\n"
    imported(f"{acts}eval 'touch h'; bash -c 'touch i'; diff <(touch j) k; trap 'touch l' EXIT\n{VERL}")
    files = {str(path) for path in Path().rglob("*") if path.is_file() and path.parts[0] != "cache"}
    assert files == {"train.sh", "models/small.sh", "keep/me", str(EXPERIMENT)}


def test_it_never_overwrites_unless_told(rlrun):
    write("train.sh", VERL)
    write(EXPERIMENT, "mine")
    result = rlrun("import", "train.sh")
    assert (result.status, "--force" in result.err, EXPERIMENT.read_text()) == (2, True, "mine")
    result = rlrun("import", "train.sh", "--name", "other", "--config-dir", "my conf")
    assert result.out.endswith("Next: train experiment=other --config-dir 'my conf' --dry-run\n")
    assert job("experiment=other", config_dirs=["my conf"])


@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_secrets_are_never_shown(rlrun, as_json):
    secrets = [
        "0123456789abcdef0123",
        "hf_AbCdEfGhIjKlMnOpQrStUvWxYz012345",
        "hunter2hunter2",
        "s3cr3t-by-flag",
        "p4ssw0rd",
    ]
    start = (
        f"export WANDB_API_KEY={secrets[0]}\nT={secrets[1]}\nexport https_proxy=http://me:{secrets[4]}@proxy:80\n"
        "export JUDGE_API_KEY\nINPUT_KEY=question\n"
    )
    write("models/small.sh", SLIME_MODEL)
    more = f'--wandb-key {secrets[3]} --judge "Bearer $T" --wandb-group {secrets[0]} --metadata-key $INPUT_KEY'
    more += " --auth $GITHUB_TOKEN"
    write("train.sh", start + SLIME.replace('"$@"', more))
    result = rlrun("import", "train.sh", "--env", f"JUDGE_API_KEY={secrets[2]}", *as_json)
    assert not [secret for secret in secrets if secret in result.out + result.err + EXPERIMENT.read_text()]
    run = job("experiment=train").run
    assert {"WANDB_API_KEY", "JUDGE_API_KEY", "GITHUB_TOKEN"} <= set(run.run.secrets)
    assert run.native_args["metadata-key"] == "question"


SECRET = "Zq81xPw93kLm27Vb55"


@pytest.mark.parametrize(
    ("start", "more"),
    [
        (
            f"export K={SECRET}\nwandb login --relogin $K\nexport AUTH={SECRET}a DB_PASS={SECRET}b",
            "--wandb-group $K",
        ),
        (
            f"""export A='{{"api_key": "{SECRET}"}}' B="--api-key {SECRET}" C=https://{SECRET}@git.example/x\n"""
            f"export D=https://hooks.slack.com/services/T/B/{SECRET}\nAPI_KEYS=({SECRET}x b)\n"
            f"source https://me:{SECRET}@files.example/x.sh",
            f'--headers "Authorization: Bearer {SECRET}" --judge ${{API_KEYS[0]}}',
        ),
        (
            f"#SBATCH --comment=HF_TOKEN={SECRET}z",
            f"--wandb-group g{SECRET} --wandb-key {SECRET} --judge-api-key a {SECRET[:-1]}",
        ),
    ],
)
def test_secrets_in_other_places(imported, start, more):
    result = imported(f"{start}\n" + SLIME.replace('"$@"', more))
    assert SECRET[:-1] not in str(result) + EXPERIMENT.read_text()


@pytest.mark.parametrize(
    "cut", ["=20 \\ \n", "=20 \\ # often\n", "=20 \\\n    # trainer.val_only=True \\\n", "=20\n", "=20 | tee log \\\n"]
)
def test_a_command_that_is_cut_short(imported, cut):
    result = imported(VERL.replace("=20 \\\n", cut))
    assert any("trainer.test_freq, trainer.total_epochs" in text for text in messages(result, "command-cut-short"))
    assert job("experiment=train").run.run.epochs == 30


def test_a_command_that_is_cut_before_it_can_be_recognised(refused):
    write("models/small.sh", SLIME_MODEL)
    message = refused(SLIME.replace("--colocate ", "--colocate\n"))["message"]
    assert "The command ends at train.sh:17" in message


def test_what_is_unknown_is_left_to_fill_in(imported):
    text = VERL.replace("per_node=8", "per_node=$GPUS").replace("/data/puzzles/train", "$DATA/train")
    result = imported(f"GPUS=$(nvidia-smi -L | wc -l)\n{text}")
    blanks = {blank["key"]: (blank["place"], blank["reason"]) for blank in result["to_fill"]}
    assert blanks == {
        "site.data": ("train.sh:9", "DATA is not set"),
        "hardware.gpus_per_node": ("train.sh:1", "GPUS is the output of `nvidia-smi`"),
    }
    assert [finding.keys for finding in findings("experiment=train")] == [("hardware.gpus_per_node",)]
    write_site("values: {data: /mnt}")
    assert job("experiment=train", "hardware.gpus_per_node=4").run.env.train_data == "/mnt/train.parquet"
    assert not imported(f"GPUS=$(nvidia-smi -L | wc -l)\n{text}", "--env", "GPUS=4", "--env", "DATA=/d")["to_fill"]


@pytest.mark.parametrize(
    ("start", "end", "blank"),
    [
        ("if [ $# -lt 2 ]; then exit 1; fi; M=$2; shift 2", "", "site.arg2"),
        ('if [ "$RANK" = 0 ]; then', "fi", "site.m"),
    ],
)
def test_a_script_that_waits_for_its_inputs(imported, start, end, blank):
    result = imported(f"{start}\n{VERL.replace('Qwen/Qwen3-4B', '$M')}{end}")
    assert [one["key"] for one in result["to_fill"]] == [blank]


def test_a_ray_jobs_variables_and_address(imported):
    write("env.yaml", "env_vars: {NCCL_DEBUG: WARN}")
    imported(VERL.replace("python3", "ray job submit --address http://head:8265 --runtime-env=env.yaml -- python3"))
    run = plan("experiment=train").runs[0].job.run
    assert (run.launcher.name, run.launcher.address, run.variables["NCCL_DEBUG"]) == ("ray", "http://head:8265", "WARN")


@pytest.mark.heavy
def test_arguments_of_a_missing_file_are_not_dropped(imported):
    text = SLIME.replace("small.sh", "absent.sh").replace('"$@"', '"${PERF_ARGS[@]}"')
    assert [blank["key"] for blank in imported(text)["to_fill"]] == ["native.slime.PERF_ARGS", "model.architecture"]
    assert findings("experiment=train", code="missing-value")
    imported(text, "--env", "PERF_ARGS=(--balance-data --wandb-group 'a b')")
    (planned,) = plan("experiment=train").runs
    assert megatron_flags(planned.job.command.args)["wandb-group"] == ["a b"]
    assert "unknown-family" in [finding.code for finding in planned.findings]


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("mini_batch_size=32", "mini_batch_size=48", f"{ACTOR}.ppo_mini_batch_size"),
        ("rollout.n=4", "rollout.n=four", "actor_rollout_ref.rollout.n"),
    ],
)
def test_what_no_run_can_say_is_kept_and_refused(imported, old, new, name):
    (refusal,) = [one for one in imported(VERL.replace(old, new))["findings"] if one["code"] == "cannot-be-expressed"]
    assert refusal["message"].startswith(name)
    assert refusal["fix"] == [f"~native.verl.{name}"]
    assert name in yaml.safe_load(EXPERIMENT.read_text())["native"]["verl"]
    assert findings("experiment=train", code="native-key-taken")


def test_the_plans_findings_give_the_scripts_line(imported):
    result = imported(VERL.replace("project_name='puzzles'", "projcet_name=a"))
    assert messages(result, "unknown-key")[0].startswith("train.sh:25: native.verl.trainer.projcet_name")


def test_a_loop_becomes_a_sweep(imported):
    body = VERL.replace("rollout.n=4", "rollout.n=$n")
    result = imported(f"for LR in 1e-6 3e-6; do for n in 4 8; do\n{body}\ndone; done")
    assert (result["command"], own_differences(result)) == (["train", "sweep=train"], {})
    grid = {"optim.lr": [1e-6, 3e-6], "algorithm.group_size": [4, 8]}
    assert yaml.safe_load(Path("conf/sweep/train.yaml").read_text())["grid"] == grid
    imported(f"for LR in 1e-6 3e-6; do\n{VERL.replace('-4b', chr(39) + '$LR' + chr(39))}\ndone")
    runs = [planned.job.run for planned in plan("sweep=train").runs]
    names = [(run.optim.lr, run.native_args["trainer.experiment_name"]) for run in runs]
    assert names == [(1e-6, "puzzles1e-6"), (3e-6, "puzzles3e-6")]


def test_sbatch_lines(imported):
    head = "#!/bin/bash\n#SBATCH -N 2 --gres=gpu:h100:8\n#SBATCH -p train # ours\n#SBATCH --time=4:00:00 --exclusive\n"
    body = VERL.replace("python3", "srun --overlap python3").replace('"$@"', "trainer.nnodes=$SLURM_NNODES")
    imported(
        f"{head}#SBATCH --array=0-1\nRATES=(1e-6 4e-6)\nLR=${{RATES[$SLURM_ARRAY_TASK_ID]}}\n{body}#SBATCH -A late"
    )
    first, second = (planned.job.run for planned in plan("sweep=train").runs)
    launcher = first.launcher
    assert (launcher.name, launcher.partition, launcher.account, launcher.sbatch) == (
        "slurm",
        "train",
        None,
        {"exclusive": True},
    )
    assert (first.hardware.name, second.optim.lr) == ("2x8h100", 4e-6)


def test_of_several_trainers_one_is_chosen(imported, refused):
    stages = VERL + VERL.replace("total_epochs=3", "total_epochs=9")
    assert refused(stages)["message"].endswith("Add --line 6 or --line 36.")
    imported(stages, "--line", "36")
    assert job("experiment=train").run.run.epochs == 9


@pytest.mark.parametrize("name", ["ppo_megatron_trainer", "ppo_megatron_trainer.yaml"])
def test_verls_own_config_for_megatron(imported, name):
    imported(VERL.replace("main_ppo", f"main_ppo --config-path=./config --config-name='{name}'"))
    assert plan("experiment=train").runs[0].job.run.backend.engine == "megatron"


def test_a_hydra_config_of_the_users(imported, refused):
    text = VERL.replace("main_ppo", "main_ppo --config-path=$PWD/configs --config-name mine")
    assert refused(text)["message"].startswith("train.sh:6: --config-")
    write("configs/mine.yaml", "defaults: [ppo_trainer, ours, _self_]\ndata: {shuffle: false, train_batch_size: 1}")
    write("configs/ours.yaml", "data: {shuffle: true, prompt_key: '${oc.env:COLUMN,question}'}")
    imported(text)
    run = job("experiment=train").run
    assert (run.env.shuffle, run.algorithm.prompts_per_step) == (False, 128)
    assert run.native_args["data.prompt_key"] == "question"


@pytest.mark.parametrize(
    ("text", "arguments", "start"),
    [
        ("", (), "train.sh:1: the script has ended"),
        ("\npython sft.py --epochs 1", (), "train.sh:2: the script starts sft.py"),
        (f"true && exit 1\n{VERL}", (), "train.sh:1: the script exits"),
        (VERL.replace("n=4", "n=4,8"), (), "train.sh:21: the trainer's argument number 16"),
        (VERL.replace("python3", "seq 3 | xargs -I{} python3"), (), "train.sh:6: xargs makes"),
        (VERL, ("--env", "A"), "--env takes"),
        (VERL, ("--name", "../up"), "../up cannot"),
        (VERL, ("--config-dir", "train.sh"), "train.sh/experiment/train.yaml was not written"),
        ("\0", (), "train.sh is not text"),
    ],
)
def test_refusals_say_where_and_why(refused, text, arguments, start):
    assert refused(text, *arguments)["message"].startswith(start)


def test_a_pipe_is_not_waited_for(rlrun):
    os.mkfifo("train.sh")
    assert "is not a file" in rlrun("import", "train.sh").err


def test_without_the_extra(refused, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if "tree_sitter" in name else find_spec(name))
    assert refused(VERL)["message"].endswith("pip install '.[import]'")


@pytest.mark.parametrize(
    "text", ["1e3", "010", "no", "a: b #c", "${x}", "???x", "é'\"\\", "-x", "", "4:00", "a\nb", "/a b/${c}"]
)
def test_text_stays_text(imported, text):
    imported(SLIME, "--", f"--wandb-group={text}")
    assert job("experiment=train").run.native_args["wandb-group"] == text


@pytest.mark.heavy
def test_damaged_scripts_give_no_traceback(rlrun, samples):
    write("models/small.sh", SLIME_MODEL)
    values = [
        "",
        "0",
        "-1",
        "null",
        "x",
        "$U",
        "$(date)",
        "[]",
        "[1,2]",
        "1e999",
        "0.5",
        "True",
        "'???'",
        "'{a:1}'",
        "'${a'",
    ]
    for seed in range(samples(12, 100)):
        chance = random.Random(seed)
        text = (VERL, SKYRL, SLIME, MEGATRON)[seed % 4]
        for _ in range(chance.randint(1, 3)):
            value = chance.choice(list(re.finditer(r"(?:(?<=[a-z]=)|(?<=[a-z] )(?=\d))[\w./-]+", text)))
            text = text[: value.start()] + chance.choice(values) + text[value.end() :]
        Path("train.sh").write_text(text)
        result = rlrun("import", "train.sh", "--force")
        assert result.status in (0, 2), seed
        assert "\0" not in result.out + result.err + (EXPERIMENT.read_text() if result.status == 0 else ""), seed
