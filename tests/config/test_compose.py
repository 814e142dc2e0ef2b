import random
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf
from pydantic import ValidationError

from rlrun.config import keys
from rlrun.config.catalog import GROUPS, Catalog
from tests.helpers import HEADLINE, ROOT, TINY, findings, job, plan, the_error, write, write_site


def test_bare_train_is_the_small_model_on_the_embedded_trainer():
    run = job().run
    assert (run.model.name, run.env.name, run.backend.name) == ("smollm2_135m", "pick", "embedded")
    assert job().id == job("model=smollm2_135m", "env=pick").id


def test_a_run_is_frozen():
    with pytest.raises(ValidationError):
        job().run.optim.lr = 1.0


def test_the_user_overrides_the_models_defaults():
    proposed = job("model=nemotron5_56b").run
    assert (proposed.backend.name, proposed.hardware.name, proposed.env.name) == ("megatron", "2x8h100", "dapo")
    for overrides in (["backend=embedded", "model=nemotron5_56b"], ["model=nemotron5_56b", "backend=embedded"]):
        assert plan(*overrides).runs[0].job.run.backend.name == "embedded"


@pytest.mark.parametrize(("env", "upper", "prompts"), [("dapo", 0.28, 64), ("gsm8k", 0.2, 32)])
def test_defaults_depend_on_model_and_env(env, upper, prompts):
    algorithm = job("model=nemotron5_56b", f"env={env}").run.algorithm
    assert (algorithm.clamp_eps_upper, algorithm.prompts_per_step) == (upper, prompts)


@pytest.mark.parametrize(("hardware", "offload"), [("2x8h100", True), ("4x8h100", True), ("8x8h100", False)])
def test_defaults_depend_on_model_and_hardware(hardware, offload):
    assert job("model=nemotron5_56b", f"hardware={hardware}").run.optim.offload is offload


def test_precedence_is_packaged_user_site_command_line():
    assert job().run.run.root == str(Path("outputs").absolute())
    write("conf/hardware/cpu.yaml", "# @package _global_\nrun: {root: /user, steps: 7}")
    # The packaged env comes later in the defaults list and sets run.steps too, but a user's file outranks it.
    assert (job().run.run.root, job().run.run.steps) == ("/user", 7)
    write_site("run: {root: /site}")
    assert job().run.run.root == "/site"
    assert job("run.root=/typed").run.run.root == "/typed"


def test_config_dir_adds_options_and_outranks_dot_conf():
    write("conf/algorithm/wide.yaml", "group_size: 32")
    write("mine/algorithm/wide.yml", "group_size: 64")
    assert job("algorithm=wide").run.algorithm.group_size == 32
    assert job("algorithm=wide", config_dirs=["mine"]).run.algorithm.group_size == 64
    assert job("algorithm=wide").run.algorithm.name == "wide"


def test_an_extended_model_keeps_its_proposals_and_overlays():
    write("conf/model/warm.yaml", "# @package _global_\ndefaults: [nemotron5_56b, _self_]\noptim: {lr: 2e-6}")
    write("conf/env/hard.yaml", "defaults: [dapo]")
    assert job("model=warm", "env=hard").id == job(*HEADLINE, "optim.lr=2e-6").id


def test_a_user_can_add_an_overlay_an_experiment_and_a_group():
    write("conf/model_env/tiny_copy.yaml", "# @package _global_\nalgorithm: {group_size: 2}")
    write("conf/experiment/mine.yaml", "# @package _global_\ndefaults: [{override /model: tiny}]\nrun.seed: 3")
    write("conf/optim/slow.yaml", "lr: 1e-7")
    for chosen in (["experiment=mine", "optim=slow"], ["+experiment=mine", "+optim=slow"]):
        run = job(*chosen).run
        assert (run.model.name, run.algorithm.group_size, run.run.seed, run.optim.lr) == ("tiny", 2, 3, 1e-7)
    assert job("experiment=null").id == job().id


def test_the_later_way_of_giving_the_length_wins():
    assert job(*TINY, "run.epochs=2").facts.steps == 2 * (800 // 16)
    write("conf/experiment/both.yaml", "# @package _global_\nrun: {steps: 3, epochs: 1}")
    assert the_error("experiment=both").code == "two-lengths"
    assert job("experiment=both", "run.steps=5").facts.steps == 5


def test_interpolations_see_defaults_variables_and_escapes(monkeypatch):
    monkeypatch.setenv("RATE", "1e-5")
    run = job(
        "algorithm.clamp_eps_upper=${algorithm.clamp_eps_lower}",
        "optim.lr=${oc.env:RATE}",
        r"run.name='${model.name}-\${kept}'",
    ).run
    assert (run.algorithm.clamp_eps_upper, run.optim.lr, run.run.name) == (0.2, 1e-5, "smollm2_135m-${kept}")


def test_tilde_resets_a_key_and_removes_a_native_one():
    assert job("~model.lora").run.model.lora.rank == 0
    assert "--fp8-margin" not in job(*HEADLINE, "~native.megatron.fp8-margin").command.args


def test_native_keys_of_another_backend():
    assert the_error(*TINY, "native.megatron.bf16=true").code == "native-key-for-other-backend"
    swept = findings(*TINY, "backend=embedded,megatron", "native.megatron.bf16=true", multirun=True)
    assert "native-key-for-other-backend" not in {finding.code for finding in swept}
    (left,) = findings(*HEADLINE, "backend=embedded", code="left-behind", level="error")
    assert "fp8-format" in left.message


@pytest.mark.parametrize("group", GROUPS)
def test_every_packaged_option_composes_and_is_described(group):
    catalog = Catalog()
    for option in catalog.options(group):
        assert plan(f"{group}={option}", "model.path=org/name", "env.train_data=copy", "env.reward=math").runs
        assert catalog.summary(group, option)
    assert catalog.options(group)


@pytest.mark.heavy
def test_composition_equals_hydras_own(samples, tmp_path, monkeypatch):
    monkeypatch.setattr("rlrun.plan.native_env.choose_env", lambda composed, backend: composed)
    monkeypatch.setattr("rlrun.plan.thinking.choose_thinking", lambda composed, *_: composed)
    conf = tmp_path / "flat"
    conf.mkdir()
    for entry in [*(ROOT / "conf").iterdir(), ROOT / "launchers"]:
        (conf / entry.name.replace("launchers", "launcher")).symlink_to(entry)
    rng, catalog = random.Random(0), Catalog()
    values = ["algorithm.kl_beta=0.5", "optim.lr=1e-5", "run.steps=9", "model.lora={rank:2}", "rollout.top_p=0.9"]
    for _ in range(samples(15, 150)):
        groups = rng.sample(["model", "env", "hardware", "backend"], rng.randint(0, 4))
        overrides = [f"{group}={rng.choice(catalog.options(group))}" for group in groups]
        overrides += ["launcher=local", "++model.path=org/name", *(f"++{value}" for value in rng.sample(values, 2))]
        overrides += ["env.train_data=copy", "env.reward=math"] if "env=custom" in overrides else []
        with hydra.initialize_config_dir(str(conf), version_base="1.3"):
            theirs = OmegaConf.to_container(hydra.compose("config", overrides))
        ours = plan(*overrides).runs[0].composed.settings.values
        # rlrun adds the options' names, and drops null native keys and an env's keys for other backends.
        own = f"native.{ours['backend.name']}."
        expected = {
            key: value
            for key, value in keys.flatten(theirs)
            if key in ours or not key.startswith("native.") or (key.startswith(own) and value is not None)
        }
        assert ours == {key: ours[key] for key in ours if key.endswith(".name")} | expected, overrides


@pytest.mark.parametrize("path", ["model/nemotron5_56b.yaml", "backend/megatron.yaml", "config.yaml"])
def test_a_copy_of_a_packaged_file_changes_only_what_was_edited(path):
    original, text = job(*HEADLINE), (ROOT / "conf" / path).read_text()
    write(f"conf/{path}", text)
    assert job(*HEADLINE).command == original.command
    write(f"conf/{path}", text.replace("prompts_per_step: 32", "prompts_per_step: 8"))
    assert job(*HEADLINE).run.algorithm.prompts_per_step == (8 if path.startswith("model") else 64)


def test_an_options_file_name_means_the_option():
    assert job("model=nemotron5_56b.yaml").id == job(*HEADLINE).id
    assert the_error("model=nemotron5_56b", "env=./dapo").code == "unknown-option"


def test_dict_overrides_merge():
    run = job("model=tiny", "model={lora:{rank:4}}", "optim={lr:0.5}", "optim={weight_decay:0.1}").run
    assert (run.model.name, run.model.lora.rank, run.optim.lr, run.optim.weight_decay) == ("tiny", 4, 0.5, 0.1)


def test_names_that_nothing_would_look_up_are_reported():
    write("conf/model_env/tiny-copy.yaml", "")
    write_site("models: {smolm2_135m: {path: /a}, qwen3_9b: {path: /b}, mine: {path: /c}}")
    assert sorted(finding.code for finding in findings(level="warning")) == ["stray-overlay", "unknown-site-model"]
    assert "Did you mean ~native.megatron.fp8-margin?" in the_error(*HEADLINE, "native.megatron.fp8-margn=null").message
