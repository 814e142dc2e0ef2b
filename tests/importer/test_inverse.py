"""Import is the inverse of translate, and takes the frameworks' defaults for what a script leaves out."""

import random
import re
import shlex
from pathlib import Path

import pytest

from rlrun.importer.importing import Import, import_script
from tests.helpers import job, plan, require_rig, write
from tests.importer.examples import VERL
from tests.rigs.verl_config import RIG, composed, resolved

CHOICES = {
    "algorithm": ["grpo", "dapo", "dr_grpo", "gspo", "cispo", "rloo", "ppo", "reinforce_pp"],
    "model": ["qwen3_4b", "qwen2_5_7b", "llama3_1_8b", "qwen3_30b_a3b"],
    "hardware": ["1x8h100", "2x8h100"],
    "algorithm.minibatches": [1, 2, 4],
    "algorithm.passes": [1, 2],
    "algorithm.kl_beta": [0, 0.02],
    "algorithm.kl_estimator": ["k1", "k2", "k3"],
    "algorithm.entropy_bonus": [0.001],
    "algorithm.tis_cap": [2],
    "algorithm.dual_clip": ["null", 5],
    "algorithm.loss_aggregation": ["token_mean", "sequence_mean"],
    "rollout.temperature": [0.7],
    "rollout.eval_temperature": [0.6],
    "rollout.engine_gpus": [1, 2],
    "rollout.separate_gpus": [4, 8],
    "optim.schedule": ["constant", "cosine"],
    "optim.warmup_steps": [3],
    "optim.grad_clip": ["null", 0.5],
    "optim.adam_beta2": [0.95],
    "optim.micro_batch_size": [1, 2],
    "optim.offload": ["true"],
    "model.parallel.tensor": [2],
    "model.lora.rank": [8],
    "run.seed": [7],
    "run.eval_every": ["null", 5],
}
OWN = {
    "verl": ["env.train_data=/d/a.parquet", "env.eval_data=/d/b.parquet"],
    "skyrl": ["env.train_data=/d/a.parquet", "env.eval_data=/d/b.parquet", "native.skyrl.environment.env_class=lcb"],
    "slime": ["env.train_data=/d/a.jsonl", "env.eval_data=/d/b.jsonl", "native.slime.rm-type=math"],
    "megatron": ["model.megatron_checkpoint=/w", "native.megatron.langrl-env-config=a.yaml"],
}
METRICS_FILE = "ray_kwargs.ray_init.runtime_env.env_vars.VERL_FILE_LOGGER_PATH"
VERSIONS = [("verl", "0.9.1"), ("verl", "0.4.1"), ("skyrl", "0.4.0"), ("skyrl", "0.3.1"), ("slime", "0.3.1")]


def accepted_job(chance, backend, version):
    while True:
        chosen = [f"{key}={chance.choice(CHOICES[key])}" for key in chance.sample(list(CHOICES), 5)]
        planned = plan(
            "model=qwen3_4b", "env=native", f"backend={backend}", f"backend.version={version}", *OWN[backend], *chosen
        )
        if not planned.is_refused(launching=False):
            return planned.runs[0].job, chosen


def without_folder(planned):
    return {re.sub(r"/outputs/\w+", "", " ".join(one.words)) for one in planned.command.arguments}


@pytest.mark.heavy
@pytest.mark.parametrize(("backend", "version"), [*VERSIONS, ("megatron", "0.21.0")])
def test_a_planned_command_imports_to_the_same_command(samples, backend, version):
    for seed in range(samples(1, 10)):
        original, chosen = accepted_job(random.Random(f"{backend}{version}{seed}"), backend, version)
        command, hardware = original.command, original.run.hardware
        starter = (
            ["torchrun", f"--nnodes={hardware.nodes}", "--nproc_per_node", "8"] if backend == "megatron" else ["python"]
        )
        module = [] if command.entrypoint.endswith(".py") else ["-m"]
        write("train.sh", shlex.join([*starter, *module, command.entrypoint, *command.args]))
        imported = import_script(Import(script="train.sh", version=version, overwrite=True))
        again = job("experiment=train", f"launcher={original.run.launcher.name}", f"run.name={original.id}")
        assert [line for line in imported.lines if line.verdict in ("changed", "lost")] == [], chosen
        assert without_folder(original) - without_folder(again) == set(), chosen
        assert all("memory" in words for words in without_folder(again) - without_folder(original)), chosen


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("version", "harmless"),
    [
        ("0.4.1", {"model.use_remove_padding"}),
        (
            "0.9.1",
            {
                *("data.seed", "rollout.multi_turn.max_assistant_turns", METRICS_FILE),
                *("trainer.v1.sampler.custom_sampler.path", "trainer.v1.sampler.custom_sampler.name"),
                "rollout.max_model_len",
            },
        ),
    ],
)
def test_verl_resolves_the_script_and_its_experiment_alike(version, harmless):
    require_rig(RIG.is_dir(), "needs `make rigs`")
    Path("train.sh").write_text(VERL.replace("['/data/puzzles/test.parquet']", "/data/test.parquet"))
    imported = import_script(Import(script="train.sh", version=version))
    ours, theirs = (
        resolved(composed(version, args)) for args in (imported.plan.runs[0].job.command.args, imported.script_args[0])
    )
    differing = {
        key.removeprefix("actor_rollout_ref.")
        for key in ours.keys() | theirs.keys()
        if ours.get(key) != theirs.get(key)
    }
    assert differing == {"trainer.default_local_dir", "trainer.logger", *harmless}
