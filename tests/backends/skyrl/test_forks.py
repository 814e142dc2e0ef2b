"""Planning and importing against edited copies of SkyRL's wheels."""

import shutil
from pathlib import Path

import pytest

from tests.backends.skyrl.test_parser import SKYRL
from tests.helpers import findings, fixed, job, the_error, typed, write
from tests.rigs.skyrl_client import accepted, folder_of

pytestmark = pytest.mark.heavy

CONFIG, YAML = "skyrl/train/config/config.py", "skyrl_train/config/ppo_base_config.yaml"
SCRIPT = """
    python -m {}.entrypoints.main_base data.train_data=[/data/train.parquet] trainer.policy.model.path=/models/policy \\
        environment.env_class=gsm8k trainer.eval_interval=-1 trainer.logger=console {}
"""
OWN_CONFIG = """
    from dataclasses import dataclass
    from skyrl.train.config import AlgorithmConfig, make_config

    @dataclass
    class Mine(AlgorithmConfig):
        patience: int = 3
        eps_clip_high: float = 0.3

    Config = make_config(algorithm_cls=Mine)
    Config.from_cli_overrides([])
    raise SystemExit("it was run")
"""


def fork_of(version):
    package = "skyrl_train" if version == "0.3.1" else "skyrl"
    shutil.copytree(folder_of(version) / package, f"repo/{package}", ignore=shutil.ignore_patterns("__pycache__"))
    write("repo/.git/HEAD", "")
    return typed("backend.checkout", str(Path("repo").absolute()))


def edit(name, old, new):
    file = Path("repo", name)
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def imported(rlrun):
    def call(text):
        write("repo/train.sh", text)
        result = rlrun("import", "repo/train.sh", "--force", "--json").json
        assert [found["message"] for found in result["findings"] if found["level"] == "error"] == []
        return result

    return call


def test_the_kl_is_refused_only_where_it_has_no_gradient():
    kl = (*SKYRL, fork_of("0.3.1"), "algorithm.kl_beta=0.01")
    assert "no gradient" in the_error(*kl).message
    edit("skyrl_train/utils/ppo_utils.py", "@torch.no_grad()\ndef compute_approx_kl", "def compute_approx_kl")
    assert "trainer.algorithm.use_kl_loss=true" in job(*kl).command.args


def test_a_kl_without_a_gradient_is_imported_as_none_with_a_warning(imported):
    fork_of("0.3.1")
    result = imported(SCRIPT.format("skyrl_train", "trainer.algorithm.use_kl_loss=true"))
    assert [found["level"] for found in result["findings"] if "no gradient" in found["message"]] == ["warning"]
    assert job("experiment=train").run.algorithm.kl_beta == 0


def test_a_key_that_a_tree_lacks_is_left_out_or_its_setting_refused():
    fork = fork_of("0.3.1")
    edit(YAML, "use_entropy_loss:", "another_key:")
    assert not [arg for arg in job(*SKYRL, fork).command.args if "use_entropy_loss" in arg]
    assert "acts as if that were false" in the_error(*SKYRL, fork, "algorithm.entropy_bonus=0.01").message


def test_a_forks_default_is_in_the_id():
    fork = fork_of("0.4.0")
    before = job(*SKYRL, fork).id
    edit(CONFIG, "advantage_batch_normalize: bool = False", "advantage_batch_normalize: bool = True")
    assert job(*SKYRL, fork).id != before


def test_a_patch_is_left_out_where_the_tree_lacks_its_parts():
    fork = fork_of("0.4.0")
    edit("skyrl/backends/skyrl_train/distributed/fsdp_strategy.py", "apply_fsdp2", "shard")
    assert "RLRUN_SKYRL_LEAVE_WORKERS" in job(*SKYRL, fork).command.variables
    edit("skyrl/train/trainer.py", "self.tracker", "self.journal")
    assert the_error(*SKYRL, fork).keys == ("env.reward",)
    native = (*SKYRL, fork, "env.train_data=/data/train.parquet", "run.eval_every=null")
    assert findings(*native, code="trainer-not-adapted")
    assert "RLRUN_SKYRL_LEAVE_TRAINER" in job(*native).command.variables


def test_an_entry_points_own_config_gives_its_keys_and_defaults(imported):
    fork_of("0.4.0")
    write("repo/mine/entrypoints/main_base.py", OWN_CONFIG)
    result = imported(SCRIPT.format("mine", "trainer.algorithm.patience=5"))
    assert result["runs"][0]["config"]["algorithm"]["clamp_eps_upper"] == 0.3
    assert not findings(*result["command"][1:], code="unverified-key")
    assert findings(*result["command"][1:], "native.skyrl.trainer.algorithm.patience=long", code="bad-value")


def test_an_entry_points_own_hydra_config_is_read():
    fork = fork_of("0.3.1")
    write(
        "repo/mine/conf/own.yaml", "data:" + Path("repo", YAML).read_text().partition("\ndata:")[2] + "\npatience: 3\n"
    )
    main = """
        HERE = str(Path(__file__).parent / "conf")

        @hydra.main(config_path=HERE, config_name="own")
        def main(config): ...
    """
    write("repo/mine/main.py", main)
    assert "patience=5" in job(*SKYRL, fork, "backend.entrypoint=mine.main", "native.skyrl.patience=5").command.args


def test_the_hardware_of_separate_engines_and_a_reference_is_kept(imported):
    fork_of("0.4.0")
    sizes = " ".join(
        f"trainer.placement.{role}_num_nodes={nodes} trainer.placement.{role}_num_gpus_per_node=8"
        for role, nodes in (("policy", 2), ("ref", 1))
    )
    apart = "trainer.placement.colocate_all=false trainer.placement.colocate_policy_ref=false"
    script = SCRIPT.format("skyrl.train", f"{sizes} {apart} generator.inference_engine.num_engines=8")
    config = imported(script)["runs"][0]["config"]
    hardware = [config["hardware"][name] for name in ("nodes", "gpus_per_node", "reserved_gpus")]
    assert (hardware, config["rollout"]["separate_gpus"]) == ([4, 8, 8], 8)


def test_one_of_the_evaluations_keys_resets_its_temperature(imported):
    fork_of("0.4.0")
    evaluation = "trainer.eval_interval=5 data.val_data=[/data/test.parquet] generator.eval_sampling_params.top_k=5"
    result = imported(SCRIPT.format("skyrl.train", evaluation))
    script, planned = (
        accepted("0.4.0", args)["config"] for args in (result["script_args"][0], result["runs"][0]["args"])
    )
    name = "generator.eval_sampling_params.temperature"
    assert planned[name] == script[name] == 1


def test_a_flat_key_brings_the_defaults_of_the_yaml_file(imported):
    fork_of("0.2.0")
    # Repositories of that time have this file, and the wheel does not.
    flat = """
        trainer: {placement: {policy_num_gpus_per_node: 4}}
        generator: {num_inference_engines: 1, inference_engine_tensor_parallel_size: 1, max_num_seqs: 7,
          backend: vllm, gpu_memory_utilization: 0.8, async_engine: true, run_engines_locally: true}
    """
    write("repo/skyrl/train/config/ppo_base_config.yaml", flat)
    (run,) = imported(SCRIPT.format("skyrl.train", "generator.num_inference_engines=4"))["runs"]
    assert run["config"]["hardware"]["gpus_per_node"] == 4
    assert {f"generator.inference_engine.{one}" for one in ("num_engines=4", "max_num_seqs=7")} <= {*run["args"]}
    fixed("moved-key", "experiment=train", "backend.entrypoint=mine", "native.skyrl.generator.enforce_eager=true")
    # A fork that always starts from the file reads only the flat keys.
    edit(CONFIG, "from_dict_config(overrides)", "from_yaml(overrides)")
    (run,) = imported(SCRIPT.format("skyrl.train", "generator.num_inference_engines=4"))["runs"]
    assert "generator.num_inference_engines=4" in run["args"]


def test_without_a_tree_it_asks_where_the_fitting_releases_differ(rlrun):
    write("train.sh", SCRIPT.format("skyrl.train", ""))
    asked = {blank["key"] for blank in rlrun("import", "train.sh", "--json").json["to_fill"]}
    assert {"algorithm.policy_loss", "algorithm.normalize_by_std"} <= asked
