import hashlib
import json

import pytest

from rlrun import envs
from tests.helpers import HEADLINE, TINY, job, write, write_site


@pytest.mark.parametrize(
    ("overrides", "golden"), [((), "4881d6be235b"), (TINY, "0865e396ac67"), (HEADLINE, "a3fb5daaabd9")]
)
def test_golden_ids(overrides, golden):
    """A change here orphans every run folder that users have."""
    assert job(*overrides).id == golden


def test_the_id_is_the_hash_of_the_deciding_values_that_are_not_neutral():
    deciding = {
        "algorithm.group_size": 16,
        "algorithm.minibatches": 2,
        "backend.name": "embedded",
        "digest.env.train_data": envs.load("pick", None).digest,
        "env.reward": "exact_match",
        "model.lora.rank": 8,
        "model.name": "smollm2_135m",
        "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "optim.adam_beta2": 0.99,
        "optim.lr": 0.0003,
        "rollout.max_response_tokens": 3,
    }
    assert job().id == hashlib.sha256(json.dumps(deciding, separators=(",", ":")).encode()).hexdigest()[:12]


@pytest.mark.parametrize(
    "override",
    [
        "run.name=other",
        "run.root=/elsewhere",
        "run.steps=640",
        "run.save_every=8",
        "run.eval_every=null",
        "run.exit_every=4",
        "launcher.max_parallel=1",
        "backend.python=/usr/bin/python3",
        "backend.checkout=/opt/megatron",
        "algorithm.kl_beta=0",
        "optim.grad_clip=1",
        "algorithm.group_size=16.0",
        "native.megatron.log-interval=1",
        "native.megatron.wandb-exp-name=mine",
        "native.megatron.fp16=false",
    ],
)
def test_what_does_not_decide_the_result_keeps_the_id(override):
    assert job(*HEADLINE, override).id == job(*HEADLINE).id


def test_what_decides_the_result_changes_the_id():
    changes = [
        "env=gsm8k",
        "hardware=4x8h100",
        "run.seed=1",
        "algorithm.clamp_eps_upper=0.3",
        "algorithm.minibatches=2",
        "rollout.temperature=1",
        "optim.lr=2e-6",
        "optim.schedule=cosine",
        "model.parallel.tensor=4",
        "model.megatron_checkpoint=/other",
        "backend.version=0.20.1",
        "backend.entrypoint=fork.py",
        "native.megatron.fp8-margin=1",
        "~native.megatron.fp8-margin",
    ]
    assert len({job(*HEADLINE).id, *(job(*HEADLINE, change).id for change in changes)}) == len(changes) + 1


def test_the_length_counts_only_under_a_decaying_schedule():
    assert job(*TINY, "optim.schedule=linear").id != job(*TINY, "optim.schedule=linear", "run.steps=101").id


def test_a_switched_off_setting_does_not_count():
    assert job(*TINY, "algorithm.kl_estimator=k1").id == job(*TINY).id
    assert job(*TINY, "algorithm.kl_beta=0.1", "algorithm.kl_estimator=k1").id != job(*TINY, "algorithm.kl_beta=0.1").id


def test_site_paths_do_not_count():
    before = job().id, job(*HEADLINE).id
    write_site("""
        backends: {megatron: {python: /p, checkout: /c, variables: {NCCL_DEBUG: INFO}}}
        models: {nemotron5_56b: {megatron_checkpoint: /m, tokenizer: /t}, smollm2_135m: {path: /s}}
    """)
    assert (job().id, job(*HEADLINE).id) == before


def test_the_contents_of_inputs_count():
    for path, overrides in [
        ("agents.yaml", lambda file: [*HEADLINE, f"native.megatron.langrl-env-config={file}"]),
        ("words/tokenizer.json", lambda file: [f"model.tokenizer={file.parent}"]),
        (
            "start/latest_checkpointed_iteration.txt",
            lambda file: [*HEADLINE, f"model.megatron_checkpoint={file.parent}"],
        ),
        ("weights/model.safetensors", lambda file: [f"model.path={file.parent}"]),
    ]:
        first = job(*overrides(write(path, "one"))).id
        assert job(*overrides(write(path, "two"))).id != first
        assert job(*overrides(write(path, "one"))).id == first
    assert job(*TINY, "env.eval_data=pick").id != job(*TINY).id


def test_a_model_folder_may_move():
    here, there = (write(f"{folder}/model.safetensors", "weights").parent for folder in ("here", "there"))
    assert job(f"model.path={here}").id == job(f"model.path={there}").id
