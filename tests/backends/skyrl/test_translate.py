"""The SkyRL backend on its own: units, switches, rules and their fixes."""

import re
from pathlib import Path
from typing import get_args

import pytest

from rlrun import backends
from rlrun.backends.support import VOCABULARY
from rlrun.config import keys
from rlrun.config.overrides import format_value
from tests.helpers import findings, fixed, job, plan, the_error, write, write_site

SKYRL = ("backend=skyrl", "model=qwen3_4b", "env=gsm8k", "hardware=1x8h100")
LEGACY = ("backend.version=0.3.1", "run.epochs=1")
BACKEND = backends.get("skyrl")


def emitted(*overrides):
    args = job(*SKYRL, *overrides).command.args
    values = dict(arg.split("=", 1) for arg in args)
    assert len(values) == len(args)
    return values


def test_a_mini_batch_is_counted_in_prompts_and_the_warm_up_in_updates():
    values = emitted("env=dapo", "algorithm.passes=2", "optim.warmup_steps=5")
    assert (values["trainer.train_batch_size"], values["generator.n_samples_per_prompt"]) == ("64", "16")
    assert values["trainer.policy_mini_batch_size"] == "16"
    assert values["trainer.policy.optimizer_config.num_warmup_steps"] == str(5 * 4 * 2)
    assert values["trainer.max_training_steps"] == "320"


def test_a_kl_weight_turns_kl_on_and_gives_the_reference_its_gpus():
    off, on = emitted(), emitted("algorithm.kl_beta=0.01")
    assert (off["trainer.algorithm.use_kl_loss"], on["trainer.algorithm.use_kl_loss"]) == ("false", "true")
    assert (on["trainer.algorithm.kl_loss_coef"], on["trainer.placement.ref_num_gpus_per_node"]) == ("0.01", "8")


@pytest.mark.parametrize(
    ("overrides", "ignored"),
    [
        ("", r"kl_loss_coef|kl_estimator|[._]ref[._]|clip_ratio_c|max_seq_len|entropy_loss_coef|tis|megatron|alpha"),
        ("algorithm=cispo", r"algorithm\.eps_clip"),
        ("algorithm=rloo", r"grpo_norm_by_std"),
        ("run.eval_every=null", r"val_data|eval_(?!interval)"),
        ("optim.micro_batch_tokens=4096", r"batch_size_per_gpu"),
        ("model.parallel.tensor=2", r"fsdp_config|sequence_parallel_size"),
    ],
)
def test_no_key_is_emitted_that_skyrl_would_ignore(overrides, ignored):
    assert [name for name in emitted(*overrides.split()) if re.search(ignored, name)] == []


def test_a_run_saves_at_its_end_and_resumes_inside_its_folder():
    planned = job(*SKYRL, "run.save_every=null", "model.lora.rank=8")
    values = dict(arg.split("=", 1) for arg in planned.command.args)
    assert int(values["trainer.ckpt_interval"]) >= planned.facts.steps
    assert values["trainer.resume_mode"] == "latest"
    for name in ("ckpt_path", "export_path", "log_path", "policy.model.lora.lora_sync_path"):
        assert Path(values[f"trainer.{name}"]).parent == planned.directory
    write(Path(values["trainer.ckpt_path"], "latest_ckpt_global_step.txt"), "100")
    assert planned.command.marker.saved_step(planned.directory) == 100


TURNS = "env=native env.train_data=/a.parquet env.eval_data=/a.parquet native.skyrl.environment.env_class=search"
REFUSED = [
    ("needs-cuda", "hardware=cpu"),
    ("batch-not-divisible", "algorithm.prompts_per_step=6 algorithm.group_size=16"),
    ("batch-not-divisible", "hardware.gpus_per_node=6 algorithm.prompts_per_step=16 algorithm.group_size=4"),
    ("batch-not-divisible", "optim.micro_batch_size=5"),
    ("layout-not-divisible", "rollout.engine_gpus=16"),
    ("layout-not-divisible", "hardware=2x8h100 rollout.separate_gpus=4 algorithm.group_size=12"),
    ("layout-not-divisible", "model.parallel.tensor=4 model.parallel.pipeline=4"),
    ("layout-not-divisible", "model.parallel.pipeline=8"),
    ("layout-not-divisible", "model.parallel.expert=2"),
    ("layout-not-divisible", "model=qwen3_30b_a3b model.parallel.expert=16"),
    ("layout-not-divisible", "model=qwen2_5_7b model.parallel.context=8"),
    ("layout-not-divisible", "model=qwen2_5_7b rollout.engine_gpus=8"),
    ("no-length-limit", "rollout.max_prompt_tokens=null"),
    ("no-length-limit", "rollout.max_prompt_tokens=null rollout.max_response_tokens=null rollout.max_total_tokens=99"),
    ("no-length-limit", f"{TURNS} rollout.max_turns=3"),
    ("conflict", "rollout.max_total_tokens=1100"),
    ("conflict", "algorithm.kl_beta=0.1 algorithm.kl_reward_beta=0.1"),
    ("conflict", f"{TURNS} native.skyrl.generator.batched=true rollout.max_turns=2 rollout.max_total_tokens=4096"),
    ("conflict", "native.skyrl.trainer.flash_attn=false"),
    ("conflict", "native.skyrl.trainer.remove_microbatch_padding=false model.parallel.context=2"),
    ("unsupported", "backend.engine=fsdp model.parallel.tensor=2"),
    ("unsupported", "optim.adam_eps=1e-15"),
    ("unsupported", "backend.engine=megatron optim.schedule=cosine"),
    ("conflict", f"{TURNS} algorithm=dapo rollout.max_turns=2 rollout.max_total_tokens=4096"),
    ("unsupported", "rollout.engine=sglang"),
    ("unsupported", "rollout.asynchronous=true"),
    ("unsupported", f"{' '.join(LEGACY)} algorithm.kl_beta=0.01"),
    ("unsupported", f"{' '.join(LEGACY)} optim.schedule=linear"),
    ("unsupported", f"{' '.join(LEGACY)} algorithm=gspo algorithm.tis_cap=2"),
    ("unsupported", f"{' '.join(LEGACY)} rollout.engine=sglang model.lora.rank=8"),
]


@pytest.mark.parametrize(("code", "overrides"), REFUSED)
def test_a_refusal_ends_with_a_fix_that_works(code, overrides):
    refused = [*SKYRL, *overrides.split()]
    finding = the_error(*refused)
    assert finding.code == code
    fix = re.search(r"(?:Try|Use|Add) ((?:\S+=[^\s,]+ ?)+)", finding.message)[1].rstrip(". ")
    assert findings(*refused, *fix.split(), level="error") == []


def test_an_entry_point_is_told_what_is_added_to_its_trainer():
    (finding,) = findings(*SKYRL, "algorithm=dapo", "backend.entrypoint=my.main", code="adapted-entrypoint")
    assert finding.keys == ("backend.entrypoint", "env.reward", "algorithm.overlong_fraction")
    assert not findings("experiment=gridsim", code="adapted-entrypoint")


def test_the_megatron_engine_says_before_training_how_to_get_weights_out():
    (finding,) = findings(*SKYRL, "backend.engine=megatron", code="cannot-export")
    assert not findings(*SKYRL, "backend.engine=megatron", *finding.fix, code="cannot-export")
    assert not findings(*SKYRL, code="cannot-export")


def test_a_native_env_class_cannot_undo_the_reward():
    finding = the_error(*SKYRL, "env=copy", "rollout.max_prompt_tokens=9", "native.skyrl.environment.env_class=aime")
    assert (finding.code, finding.keys[1]) == ("native-key-taken", "env.reward")


@pytest.mark.parametrize(
    ("name", "owner"),
    [
        ("trainer.algorithm.eps_clip_low", "algorithm.clamp_eps_lower"),
        ("trainer.algorithm.kl_loss_coef", "algorithm.kl_beta"),
        ("trainer.algorithm.use_tis", "algorithm.tis_cap"),
        ("trainer.algorithm.temperature", "rollout.temperature"),
        ("trainer.override_entrypoint", "backend.entrypoint"),
    ],
)
def test_a_native_key_that_the_run_decides_names_its_owner(name, owner):
    finding = the_error(*SKYRL, f"native.skyrl.{name}=1")
    assert (finding.code, finding.keys[1]) == ("native-key-taken", owner)


def test_a_misspelt_native_key_is_refused_unless_a_fork_may_have_it():
    typo = "native.skyrl.trainer.eval_batch_sise=8"
    assert "Did you mean native.skyrl.trainer.eval_batch_size?" in the_error(*SKYRL, typo).message
    assert findings(*SKYRL, typo, "backend.entrypoint=my.main", level="note", code="unverified-key")
    assert emitted(*LEGACY, typo, "backend.entrypoint=my.main")["++trainer.eval_batch_sise"] == "8"


def test_a_native_key_replaces_the_logger_and_keeps_the_id():
    assert emitted("native.skyrl.trainer.logger=tensorboard")["trainer.logger"] == "tensorboard"
    assert job(*SKYRL, "native.skyrl.trainer.logger=tensorboard").id == job(*SKYRL).id
    assert job(*SKYRL, "native.skyrl.generator.sampling_params.top_k=20").id != job(*SKYRL).id


def test_a_missing_env_class_is_a_warning():
    assert findings(*SKYRL, "env=native", level="warning", code="no-env-class")
    assert not findings(*SKYRL, code="no-env-class")


def test_a_checkout_is_imported_first_and_must_hold_the_entry_point(tmp_path):
    overrides = (*SKYRL, "backend.checkout=src", "backend.variables.PYTHONPATH=/envs")
    command = job(*overrides).command
    assert command.directory == str(tmp_path / "src")
    assert command.variables == {"PYTHONPATH": f"{tmp_path}/src:/envs", "SKYRL_PYTHONPATH_EXPORT": "1"}

    def is_missing():
        return any("backend.checkout" in finding.keys for finding in findings(*overrides, level="needs"))

    write("src/README.md", "")
    assert is_missing()
    write("src/skyrl/train/entrypoints/main_base.py", "")
    assert not is_missing()


@pytest.mark.parametrize(
    ("entrypoint", "start", "missing"),
    [
        ("my.main", ["-m", "my.main"], set()),
        ("my/main.py", ["my/main.py"], {"backend.checkout"}),
        ("/my/main.py", ["/my/main.py"], {"backend.entrypoint"}),
    ],
)
def test_an_entry_point_is_a_module_or_a_script(entrypoint, start, missing):
    overrides = (*SKYRL, "backend.python=python", f"backend.entrypoint={entrypoint}")
    planned = job(*overrides)
    assert planned.command.argv[: 2 + len(start)] == ["python", str(planned.directory / "env/rlrun_skyrl.py"), *start]
    needed = {key for finding in findings(*overrides, level="needs") for key in finding.keys}
    assert needed & {"backend.checkout", "backend.entrypoint"} == missing


def test_gridsim_takes_its_paths_from_the_site_file():
    write_site(
        """
        models: {qwen3_4b_gridsim_sft: {path: /models/sft}}
        backends: {skyrl: {data: {gridsim: {train_data: /rows/train.parquet, eval_data: /rows/eval.parquet}}}}
        """
    )
    assert {
        "trainer.policy.model.path=/models/sft",
        "data.train_data=[/rows/train.parquet]",
        "data.val_data=[/rows/eval.parquet]",
    } <= {*job("experiment=gridsim").command.args}


def test_gridsim_cannot_leave_its_env_behind_unnoticed():
    (finding,) = findings("experiment=gridsim", "backend=embedded", level="error", code="left-behind")
    assert {*finding.keys} == {
        "backend.entrypoint",
        "native.skyrl.environment.env_class",
        "native.skyrl.generator.chat_template_kwargs.enable_thinking",
    }


DIFFERING = {
    "algorithm.group_size": "algorithm.group_size=1",
    "algorithm.kl_beta": "algorithm.kl_beta=0.01",
    "algorithm.entropy_bonus": "algorithm.entropy_bonus=0.01",
    "algorithm.dynamic_sampling": "algorithm.dynamic_sampling=true",
    "algorithm.loss_aggregation": "algorithm.loss_aggregation=token_mean",
    "algorithm.loss_divisor": "algorithm=dr_grpo",
    "rollout.temperature": "rollout.temperature=0.7 algorithm.kl_reward_beta=0.01",
    "rollout.max_total_tokens": "rollout.max_total_tokens=2048 rollout.max_response_tokens=null",
    "rollout.max_turns": f"{TURNS} rollout.max_turns=2 rollout.max_total_tokens=4096",
    "optim.schedule": "optim.schedule=cosine",
    "optim.warmup_steps": "optim.warmup_steps=2",
}


@pytest.mark.parametrize("version", BACKEND.support)
def test_every_key_has_a_cell_and_every_difference_a_note(version):
    cells = BACKEND.support[version]
    assert {*VOCABULARY} <= cells.keys()
    for key in (key for key, cell in cells.items() if cell.level == "differs"):
        notes = findings(*SKYRL, f"backend.version={version}", "run.epochs=1", *DIFFERING[key].split(), level="note")
        assert any(note.code.endswith("-differs") and key in note.keys for note in notes), key


def test_a_plain_run_differs_in_nothing():
    assert [finding for finding in findings(*SKYRL) if finding.code.endswith("-differs")] == []


def another_value(key, value):
    if isinstance(value, list | dict):
        return ["END"] if isinstance(value, list) else {"effort": "low"}
    if isinstance(value, bool) or key == "rollout.thinking":
        return not value
    if isinstance(value, int | float):
        return value * 2 + 1 if isinstance(value, int) else value * 0.5 + 0.01
    annotation = keys.FIELDS[key].annotation
    choices = [choice for kind in (annotation, *get_args(annotation)) for choice in get_args(kind)]
    usual = (value, "vllm", "fsdp")
    words = (choice for choice in choices if isinstance(choice, str) and choice not in usual)
    return next(words, 0.5 if key.endswith("fraction") else 64)


@pytest.mark.heavy
@pytest.mark.parametrize("version", [(), LEGACY], ids=["0.4.0", "0.3.1"])
def test_a_changed_setting_changes_the_command_or_is_reported(version):
    base = (*SKYRL, *version, "algorithm.overlong_fraction=0.25", *(() if version else ("algorithm.kl_beta=0.01",)))
    before = job(*base)
    for key in VOCABULARY:
        (after,) = plan(*base, f"{key}={format_value(another_value(key, before.run.value(key)))}").runs
        args = [word.replace(after.job.id, before.id).replace('"', "") for word in after.job.command.args]
        is_changed = args != [word.replace('"', "") for word in before.command.args]
        is_changed |= after.job.command.variables != before.command.variables
        assert is_changed or any(key in finding.keys for finding in after.findings), key


@pytest.mark.parametrize("key", ["rollout.temperature", "rollout.eval_temperature"])
def test_a_temperature_that_vllm_refuses_is_refused_at_once(key):
    assert fixed("bad-value", "backend=skyrl", "model=qwen3_4b", "env=gsm8k", f"{key}=2.5").keys == (key,)
