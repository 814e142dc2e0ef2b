import pytest

from tests.helpers import HEADLINE, TINY, findings, fixed, job

UPPER = "algorithm.clamp_eps_upper=0.2,0.28"
QWEN = ("model=qwen3_4b", "env=gsm8k", "hardware=1x8h100")
ONE_UPDATE = (*TINY, "algorithm.minibatches=1")


@pytest.mark.parametrize(
    ("code", "overrides"),
    [
        ("group-of-one", "algorithm.group_size=1"),
        ("clamp-has-no-effect", "algorithm.minibatches=1"),
        ("clamp-has-no-effect", "algorithm.minibatches=1 algorithm.prompts_per_step=3"),
        ("warmup-too-long", "optim.warmup_steps=20 run.steps=20"),
        ("no-effect", "algorithm.loss_divisor=8"),
        ("no-effect", "model.lora.alpha=8"),
        ("no-effect", "rollout.eval_samples=4"),
        ("no-effect", "algorithm.overlong_fraction=0.01"),
        ("no-effect", "rollout.max_prompt_tokens=32 rollout.max_total_tokens=32"),
        ("longer-than-context", "rollout.max_response_tokens=100000 model.architecture.context_tokens=64"),
        ("batch-not-divisible", "algorithm.minibatches=7"),
        ("two-lengths", "run.steps=5 run.epochs=1"),
        ("missing-value", "algorithm.loss_aggregation=constant"),
        ("conflict", "algorithm.policy_loss=gspo algorithm.dual_clip=3"),
        ("conflict", "algorithm.baseline=leave_one_out"),
        ("conflict", "algorithm.dynamic_sampling=true algorithm.group_size=1"),
        ("unsupported", "rollout.partial=true"),
    ],
)
def test_each_fix_works_when_pasted(code, overrides):
    assert fixed(code, *TINY, *overrides.split())


@pytest.mark.parametrize("backend", ["megatron", "slime"])
@pytest.mark.parametrize("algorithm", ["dr_grpo", "rloo"])
def test_what_is_offered_for_an_unsupported_algorithm_works(backend, algorithm):
    run = (*QWEN, f"backend={backend}", f"algorithm={algorithm}")
    refusals = findings(*run, level="error")
    for refusal in refusals:
        assert {found.code for found in findings(*run, *refusal.fix, level="error")} <= {"unsupported"}
    for other in {name for found in refusals for name in found.message[:-1].partition("backend=")[2].split(" or ")}:
        assert not findings(*run, f"backend={other}", code="unsupported")


@pytest.mark.parametrize(
    ("backend", "overrides", "has_no_effect"),
    [
        ("verl", "rollout.asynchronous=true rollout.partial=true rollout.separate_gpus=4 algorithm.tis_cap=2", True),
        ("megatron", "rollout.asynchronous=true rollout.partial=true algorithm.tis_cap=2", True),
        ("slime", "rollout.asynchronous=true rollout.separate_gpus=4 algorithm.tis_cap=2", True),
        ("verl", "native.verl.algorithm.rollout_correction.bypass_mode=true", False),
        ("megatron", "native.megatron.hidden-dropout=0.1", False),
        ("slime", "native.slime.use-rollout-logprobs=true", False),
        ("skyrl", "algorithm=cispo", True),
        ("skyrl", "algorithm=cispo native.skyrl.trainer.algorithm.cispo.cispo_anchor=rollout", False),
        ("skyrl", "model.lora.rank=8 native.skyrl.trainer.policy.model.lora.dropout=0.1", False),
    ],
)
def test_one_update_can_clamp_where_the_ratio_is_not_to_the_trainers_own_pass(backend, overrides, has_no_effect):
    sweep = (*QWEN, f"backend={backend}", "algorithm.minibatches=1", *overrides.split(), UPPER)
    assert bool(findings(*sweep, multirun=True, code="inert-axis")) == has_no_effect


@pytest.mark.parametrize(
    ("backend", "key"), [("verl", "algorithm.gamma"), ("skyrl", "trainer.algorithm.gamma"), ("slime", "gamma")]
)
def test_a_sweep_of_a_native_key_that_is_never_read_has_no_effect(backend, key):
    axis = f"native.{backend}.{key}"
    (finding,) = findings(*QWEN, f"backend={backend}", f"{axis}=0.9,1.0", multirun=True, code="inert-axis")
    assert finding.keys[0] == axis


def test_a_run_that_only_evaluates_is_told_nothing_about_training():
    codes = {found.code for found in findings(*ONE_UPDATE, "algorithm.group_size=1", "run.steps=0")}
    assert not codes & {"group-of-one", "clamp-has-no-effect"}


def test_the_headline_sweep_of_the_clamp_has_no_effect_until_there_are_several_updates():
    finding = fixed("inert-axis", *HEADLINE, UPPER, multirun=True)
    assert finding.level == "warning"
    assert "1 run would only repeat another, wasting 16 GPU-hours for each hour" in finding.message
    assert finding.message.endswith("Use algorithm.minibatches=4.")


def test_the_waste_is_that_of_all_but_one_run_of_each_kind():
    sweep = (*HEADLINE, "algorithm.clamp_eps_upper=0.2,0.24,0.28", "run.seed=1,2", "launcher.time=4h")
    (finding,) = findings(*sweep, multirun=True, code="inert-axis")
    assert f"4 runs would only repeat another, wasting {4 * 20 * 16 * 4:,} GPU-hours" in finding.message
    (partly,) = findings(*sweep, "algorithm.minibatches=1,4", multirun=True, code="inert-axis")
    assert "at 6 of its 12 points: 4 runs" in partly.message


@pytest.mark.parametrize(
    "axis",
    [
        "algorithm.clamp_eps_lower=0.1,0.2",
        "algorithm.dual_clip=null,3",
        "algorithm.kl_estimator=k2,k3",
        "algorithm.overlong_penalty=1,2",
        "model.lora.alpha=16,32",
        "rollout.eval_top_p=0.9,1",
    ],
)
def test_other_axes_without_effect(axis):
    assert fixed("inert-axis", *ONE_UPDATE, axis, multirun=True).keys[0] == axis.partition("=")[0]


@pytest.mark.parametrize(
    "axes",
    [
        "optim.lr=1e-3,1e-4",
        "algorithm.kl_estimator=k2,k3 algorithm.kl_beta=0,0.1",
        f"{UPPER} run.seed=1,2 sweep.paired=algorithm.clamp_eps_upper,run.seed",
        *(f"sweep={name}" for name in ("clamp_eps", "group_size", "kl_beta", "grpo_grid")),
    ],
)
def test_a_sweep_that_wastes_nothing_has_no_warning(axes):
    assert not findings(
        *TINY, *([] if "sweep=" in axes else ONE_UPDATE), *axes.split(), multirun=True, code="inert-axis"
    )


def test_warnings_and_notes_are_silenced_by_code_but_errors_are_not(train):
    lone = (*TINY, "algorithm.group_size=1", "--dry-run", "--strict")
    assert (train(*lone).status, train(*lone, "run.silence=group-of-one").status) == (2, 0)
    assert findings(*TINY, "algorithm.minibatches=7", "run.silence=[batch-not-divisible]", level="error")
    assert job(*TINY, "run.silence=[held-out]").id == job(*TINY).id
    assert not findings(*HEADLINE, UPPER, "run.silence=[inert-axis]", multirun=True, code="inert-axis")
    assert findings(*HEADLINE, UPPER, "run.silence=[clamp-has-no-effect]", multirun=True, code="inert-axis")


def test_a_misspelt_code_gets_the_nearest():
    (finding,) = findings(*TINY, "run.silence=[never_saves]", code="unknown-code")
    assert finding.message.endswith("Did you mean never-saves?")


def test_too_many_gpus_for_a_trainer_become_the_most_that_it_takes():
    assert list(fixed("unsupported", *QWEN, "backend=embedded").fix) == ["hardware.gpus_per_node=1"]


@pytest.mark.parametrize(
    ("code", "override"), [("unsupported", "run.epochs=1"), ("no-length-limit", "rollout.max_prompt_tokens=null")]
)
def test_a_fix_also_takes_back_what_would_clash_with_it(code, override):
    assert fixed(code, *QWEN, "backend=megatron", override)


@pytest.mark.parametrize("backend", ["verl", "skyrl", "megatron", "slime"])
def test_a_group_of_one_is_not_said_to_learn_nothing_where_its_advantage_is_its_reward(backend):
    (finding,) = findings(*QWEN, f"backend={backend}", "algorithm.group_size=1", code="group-of-one")
    assert ("nothing is learnt" in finding.message) == (backend in ("megatron", "slime"))
