"""The overrides that put each trainer on a CPU. Each function skips the test if its trainer is absent."""

import os

import pytest

from tests.helpers import RIGS, ROOT, require_rig, typed
from tests.launch.cluster import variables
from tests.training import megatron

LIGHT_RAY = "launcher.ray_start=['--include-dashboard=false','--object-store-memory=200000000']"


def _on_ray(rig, python, *search_path):
    require_rig((ROOT / ".rigs" / rig / ".installed").exists(), f"the {rig} rig is not installed: run `make rigs`")
    return [
        *("hardware.gpus_per_node=1", LIGHT_RAY, typed("backend.python", str(ROOT / ".rigs" / python))),
        *variables(PYTHONPATH=os.pathsep.join(map(str, [RIGS / "common", *search_path]))),
        *variables(TORCHDYNAMO_DISABLE=1, HF_HUB_OFFLINE=1, RAY_worker_register_timeout_seconds=300),
        *variables(RAY_worker_niceness=0),  # Or the tests beside this one would starve it.
    ]


def megatron_rl():
    path = os.pathsep.join(map(str, [RIGS / "common", RIGS / "megatron_cpu"]))
    return [*megatron.overrides(), *variables(PYTHONPATH=path), "hardware.gpus_per_node=1"]


def embedded():
    return ["backend=embedded", "hardware=cpu"]


def verl():
    native = {
        "trainer.device": "cpu",
        "actor_rollout_ref.actor.strategy": "fsdp2",
        "actor_rollout_ref.model.use_remove_padding": "false",
        "actor_rollout_ref.model.override_config.attn_implementation": "eager",
        "actor_rollout_ref.rollout.agent.num_workers": 1,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "reward.num_workers": 1,
        "data.dataloader_num_workers": 0,
    }
    return [
        *("backend=verl", *_on_ray("verl-train", "verl-train/bin/python", RIGS / "verl_cpu")),
        *variables(VERL_USE_EXTERNAL_MODULES="verl_cpu", VERL_PLATFORM="cpu", VERL_ENGINE_DEVICE="cuda"),
        *variables(TQ_NUM_THREADS=1),
        *(f"native.verl.{name}={value}" for name, value in native.items()),
    ]


def skyrl():
    return [
        *("backend=skyrl", *_on_ray("skyrl", "skyrl/env/bin/python", RIGS / "skyrl_cpu")),
        *variables(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_NO_USAGE_STATS=1),
        "native.skyrl.data.dataloader.num_workers=0",
    ]


def slime():
    checkout, its_megatron = (os.environ.get(name) for name in ("RLRUN_TEST_SLIME", "RLRUN_TEST_SLIME_MEGATRON"))
    if not (checkout and its_megatron):
        pytest.skip("RLRUN_TEST_SLIME and RLRUN_TEST_SLIME_MEGATRON do not name checkouts of slime and its Megatron")
    return [
        *("backend=slime", typed("backend.checkout", checkout)),
        *_on_ray("slime", "skyrl/env/bin/python", RIGS / "slime_cpu", ROOT / ".rigs" / "slime", its_megatron),
        # slime's softmax includes the rows that pad the vocabulary, which would be most of this one.
        "native.slime.make-vocab-size-divisible-by=8",
    ]


TRAINERS = {"embedded": embedded, "verl": verl, "skyrl": skyrl, "slime": slime, "megatron": megatron_rl}
