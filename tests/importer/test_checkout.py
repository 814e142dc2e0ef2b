"""Importing against the author's own tree, and without one."""

import os
from pathlib import Path

import pytest

from tests.backends.verl.forks import edit, fork_of
from tests.helpers import findings, job, write
from tests.importer.examples import VERL
from tests.importer.test_command import ACTOR, differences, imported, messages, refused  # noqa: F401
from tests.rigs.verl_config import resolved

UNDATED = VERL.replace(" algorithm.use_kl_in_reward=False", "")
"""No key of it tells one release from another."""
CONFIG = "repo/verl/trainer/config/ppo_trainer.yaml"
FOLDERS_AND_LOGGING = {"trainer.default_local_dir", "trainer.experiment_name", "trainer.logger"}


@pytest.fixture
def from_repository(rlrun):
    def call(text, *arguments):
        write("repo/.git/HEAD", "")
        write("repo/scripts/train.sh", text)
        result = rlrun("import", "repo/scripts/train.sh", "--force", "--json", *arguments)
        assert result.status == 0, result.out
        assert [found["message"] for found in result.json["findings"] if found["level"] == "error"] == []
        return result.json

    return call


def composed_on(tree, args):
    from hydra import compose, initialize_config_dir

    with initialize_config_dir(os.path.abspath(f"{tree}/verl/trainer/config"), version_base=None):
        return resolved(compose("ppo_trainer", overrides=args))


def test_without_a_tree_it_asks_where_the_fitting_versions_differ(imported):  # noqa: F811
    result = imported(UNDATED)
    assert "0.9.1, 0.8.0, 0.7.1, 0.6.1, 0.5.0, 0.4.1, 0.3.0," in messages(result, "dialect-recognised")[0]
    reasons = {blank["key"]: blank["reason"] for blank in result["to_fill"]}
    assert reasons.keys() == {"algorithm.dual_clip", "algorithm.entropy_bonus"}
    assert reasons["algorithm.entropy_bonus"].endswith("and 0.001 on verl 0.3.0")
    assert findings("experiment=train", code="missing-value")
    assert imported(UNDATED, "--backend-version", "0.3.0")["to_fill"] == []
    assert job("experiment=train").run.algorithm.entropy_bonus == 0.001


@pytest.mark.parametrize(
    ("words", "values", "native"),
    [
        ("algorithm.adv_estimator=gae critic.model.path=/critic", ("critic", "ppo"), {"critic.model.path": "/critic"}),
        ("algorithm.adv_estimator=reinforce_plus_plus", ("batch_mean", "ppo"), {}),
        ("algorithm.adv_estimator=remax", ("native", "ppo"), {"algorithm.adv_estimator": "remax"}),
        (f"{ACTOR}.policy_loss.loss_mode=sapo", ("group_mean", "native"), {f"{ACTOR}.policy_loss.loss_mode": "sapo"}),
        (f"{ACTOR}.kl_loss_type=abs", ("group_mean", "native"), {f"{ACTOR}.kl_loss_type": "abs"}),
        (
            "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive",
            ("native", "ppo"),
            {"algorithm.adv_estimator": "grpo", "algorithm.kl_ctrl.type": "adaptive"},
        ),
    ],
)
def test_any_algorithm_is_imported(imported, words, values, native):  # noqa: F811
    assert not differences(imported(VERL, "--", *words.split()), "lost", "changed")
    run = job("experiment=train").run
    assert (run.algorithm.baseline, run.algorithm.policy_loss) == values
    assert native.items() <= run.native_args.items()


def test_a_teachers_gpus_are_part_of_the_hardware(imported):  # noqa: F811
    imported(
        VERL,
        "--",
        "trainer.n_gpus_per_node=6",
        "distillation.enabled=True",
        "distillation.nnodes=1",
        "distillation.n_gpus_per_node=2",
        "data.train_batch_size=96",
        f"{ACTOR}.ppo_mini_batch_size=24",
    )
    hardware = job("experiment=train").run.hardware
    assert (hardware.nodes, hardware.gpus_per_node, hardware.reserved_gpus) == (1, 8, 2)


def test_a_checkout_without_the_framework_is_refused(refused):  # noqa: F811
    Path("empty").mkdir()
    assert "holds no copy of verl" in refused(VERL, "--checkout", "empty")["message"]
    assert "is not a folder" in refused(VERL, "--checkout", "nowhere")["message"]
    assert "Give one" in refused(VERL, "--checkout", "empty", "--backend-version", "0.4.1")["message"]


@pytest.mark.heavy
@pytest.mark.parametrize("version", ["0.3.0", "0.5.0", "0.7.0"])
def test_the_plan_composes_on_the_authors_tree_to_the_scripts_own_config(from_repository, version):
    fork_of(version, "repo")
    edit(CONFIG, "adv_estimator: gae", "adv_estimator: grpo\n  own_beta: 0.1")
    script = UNDATED.replace(
        "\"['/data/puzzles/test.parquet']\"", "/data/test.parquet critic.model.tokenizer_path=null"
    )
    script = script.replace("algorithm.adv_estimator=grpo", "algorithm.own_beta=0.3 algorithm.kl_ctrl.kl_coef=0.5")
    result = from_repository(script)
    planned = job("experiment=train")
    assert (planned.run.backend.checkout, planned.run.algorithm.baseline) == (os.path.abspath("repo"), "group_mean")
    ours, theirs = (composed_on("repo", args) for args in (planned.command.args, result["script_args"][0]))
    differing = {key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key) and "LOGGER" not in key}
    assert differing - FOLDERS_AND_LOGGING <= {"data.seed"}  # Null in the script, which leaves the order to chance.


@pytest.mark.heavy
def test_a_framework_in_a_subfolder_is_found_and_the_entry_point_starts_at_home(from_repository):
    fork_of("0.4.1", "repo/third_party/verl")
    write("repo/ours/main.py", "")
    from_repository(VERL.replace("verl.trainer.main_ppo", "ours.main").replace("/data/puzzles/train", "data/train"))
    planned, repository = job("experiment=train"), os.path.abspath("repo")
    assert (planned.run.backend.version, planned.command.directory) == ("0.4.1", repository)
    assert planned.command.variables["PYTHONPATH"].startswith(f"{repository}:{repository}/third_party/verl")
    assert planned.run.env.train_data == f"{repository}/data/train.parquet"


@pytest.mark.heavy
def test_a_config_file_of_the_repository_is_kept_and_gives_the_defaults(from_repository):
    fork_of("0.4.1", "repo")
    write(
        "repo/verl/trainer/config/ours.yaml",
        "defaults: [ppo_trainer, _self_]\nactor_rollout_ref: {actor: {entropy_coeff: 0.02}}",
    )
    from_repository(VERL.replace("main_ppo", "main_ppo --config-name ours"))
    planned = job("experiment=train")
    assert (planned.command.args[0], planned.run.algorithm.entropy_bonus) == ("--config-name=ours", 0.02)


@pytest.mark.heavy
@pytest.mark.parametrize(("size", "minibatches"), [(128, 4), (1024, 1)])
def test_a_minibatch_that_is_counted_in_samples_or_is_larger_than_the_batch(from_repository, size, minibatches):
    fork_of("0.3.0", "repo")
    edit("repo/verl/workers/fsdp_workers.py", "self.config.actor.ppo_mini_batch_size *= self.config.rollout.n", "pass")
    from_repository(UNDATED.replace("mini_batch_size=32", f"mini_batch_size={size}"))
    planned = job("experiment=train")
    assert planned.run.algorithm.minibatches == minibatches
    assert f"{ACTOR}.ppo_mini_batch_size={size}" in planned.command.args


@pytest.mark.heavy
def test_gpus_of_the_job_that_the_trainer_leaves_are_kept(from_repository):
    fork_of("0.4.1", "repo")
    result = from_repository(
        VERL.replace("set -x", "#SBATCH --nodes=1 --gpus-per-node=8").replace("node=8 \\", "node=4 \\")
    )
    run = job("experiment=train").run
    assert (run.hardware.gpus, run.training_gpus, len(messages(result, "allocation-differs"))) == (8, 4, 1)


@pytest.mark.heavy
def test_a_config_group_of_the_repository_is_chosen_as_the_script_chooses_it(from_repository):
    fork_of("0.7.1", "repo")
    write("repo/verl/trainer/config/data/ours.yaml", "defaults: [legacy_data, _self_]\nshuffle: false\ncrop: 3")
    edit(CONFIG, "data@data: legacy_data", "data: legacy_data")
    from_repository(VERL, "--", "data=ours", "data.crop=4")
    planned = job("experiment=train")
    assert ({"data=ours", "data.crop=4"} <= {*planned.command.args}, planned.run.env.shuffle) == (True, False)


@pytest.mark.heavy
def test_what_only_the_fork_knows_stays_as_the_script_has_it(from_repository):
    fork_of("0.3.0", "repo")
    edit("repo/verl/trainer/ppo/ray_trainer.py", "self.config.data.get('seed', 1)", "self.config.data.seed")
    own = ["+data.seed=42", f"+{ACTOR}.clip_ratio_low=0.1", "actor_rollout_ref.rollout.name=vllm_with_tools"]
    from_repository(UNDATED, "--", *own, "trainer.total_training_steps=500")
    command = job("experiment=train").command
    assert {*(word.lstrip("+") for word in own), "trainer.total_epochs=3"} <= {arg.lstrip("+") for arg in command.args}
    assert not command.marks_last_step


@pytest.mark.heavy
def test_a_default_that_follows_another_key_follows_the_scripts_value(from_repository):
    fork_of("0.4.1", "repo")
    edit(CONFIG, "adv_estimator: gae", "adv_estimator: gae\n  eps_high: 0.2\n  top_k: 20")
    edit(CONFIG, "clip_ratio_high: 0.2", "clip_ratio_high: ${algorithm.eps_high}")
    edit(CONFIG, "    top_k: -1", "    top_k: ${algorithm.top_k}")
    edit(CONFIG, "entropy_coeff: 0", "entropy_coeff: ${eval:'2 * 0.01'}")
    result = from_repository(VERL, "--", "algorithm.eps_high=0.28")
    planned = job("experiment=train")
    assert planned.run.algorithm.clamp_eps_upper == 0.28
    assert "actor_rollout_ref.rollout.top_k=20" in planned.command.args
    assert f"{ACTOR}.entropy_coeff" in differences(result, "changed")
