"""Where verl's models go: the pools of GPUs, and what it asks of Ray."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from rlrun.backends.base import Setting
from rlrun.backends.verl.versions import ROLLOUT, native_keys, version_of
from rlrun.config.schema import Run

_CPUS_PER_GPU = 3
"""verl/single_controller/ray/base.py, ResourcePoolManager.max_colocate_count."""
_STORAGE_UNITS, _USUAL_STORAGE_UNITS = "transfer_queue.backend.SimpleStorage.num_data_storage_units", 8
_RAY_SIZES = re.compile(r"ray_init\.(num_[cg]pus|resources|object_store_memory)")
RAY_INIT = "ray_kwargs.ray_init"
OWN_POOLS = {"reward.reward_model.enable_resource_pool": "reward.reward_model", "distillation.enabled": "distillation"}
"""The switches that give a model GPUs of its own, each with the section that sizes them."""


class Pool(NamedTuple):
    """GPUs that verl reserves together."""

    nodes: int
    gpus_per_node: int


def pools(run: Run) -> tuple[Pool, Pool]:
    """Return the GPUs that train, and those that only generate."""
    return _pool(run, run.training_gpus), _pool(run, run.rollout.separate_gpus)


def own_pools(run: Run) -> dict[str, str]:
    """Return the switches and sections of the models that have GPUs of their own."""
    native = native_keys(run)
    return {switch: section for switch, section in OWN_POOLS.items() if native.get(switch)}


def pool_gpus(run: Run, section: str) -> int:
    """Count the GPUs that a model's own pool asks for."""
    native, placed = native_keys(run), {setting.name: setting.value for setting in own_pool_settings(run)}

    def size(name: str) -> int:
        usual = placed.get(name) or version_of(run).keys.default(native.version.key_name(name))
        return native.count(name, usual if isinstance(usual, int) else 0)

    return size(f"{section}.nnodes") * size(f"{section}.n_gpus_per_node")


def ray_sizing_keys(run: Run) -> list[str]:
    return [name for name in run.native_args if _RAY_SIZES.search(name)]


def starts_its_own_ray(run: Run) -> bool:
    return bool(ray_sizing_keys(run)) and run.hardware.nodes == 1


def least_cpus(run: Run) -> int:
    """Count the CPUs beside each GPU, and a node's share of the task runner, the queue's controller and its storage."""
    gpus, native = run.hardware.gpus_per_node, native_keys(run)
    if not version_of(run).has_v1_trainer:
        return gpus + 1
    queue = 1 + native.count(_STORAGE_UNITS, _USUAL_STORAGE_UNITS) if native.get("trainer.use_v1", True) else 0
    return _CPUS_PER_GPU * gpus + -(-(1 + queue) // run.hardware.nodes)


def ample_cpus(run: Run) -> int:
    return least_cpus(run) + run.hardware.gpus_per_node + 6


def managed_settings(run: Run) -> Iterator[Setting]:
    training, generating = pools(run)
    separate = "rollout.separate_gpus"
    yield Setting("trainer.nnodes", training.nodes, ("hardware.nodes", separate))
    yield Setting("trainer.n_gpus_per_node", training.gpus_per_node, ("hardware.gpus_per_node", separate))
    if not version_of(run).has_v1_trainer:
        return
    mode = "colocate_async" if run.rollout.asynchronous else "sync"
    if run.rollout.separate_gpus:
        mode = "separate_async"
    yield Setting("trainer.v1.trainer_mode", mode, ("rollout.asynchronous", "rollout.partial", separate))
    if run.rollout.separate_gpus:
        yield Setting(f"{ROLLOUT}.nnodes", generating.nodes, (separate,))
        yield Setting(f"{ROLLOUT}.n_gpus_per_node", generating.gpus_per_node, (separate,))
        updates = run.algorithm.minibatches
        yield Setting("trainer.v1.separate_async.parameter_sync_step", updates, ("algorithm.minibatches",))


def own_pool_settings(run: Run) -> Iterator[Setting]:
    sections, keys = list(own_pools(run).values()), ("hardware.reserved_gpus",)
    if len(sections) == 1 and run.hardware.reserved_gpus:
        nodes, width = _pool(run, run.hardware.reserved_gpus)
        yield Setting(f"{sections[0]}.nnodes", nodes, keys)
        yield Setting(f"{sections[0]}.n_gpus_per_node", width, keys)


def _pool(run: Run, gpus: int) -> Pool:
    """Place GPUs on whole nodes, or on a part of the only one."""
    nodes, width = run.hardware.nodes, run.hardware.gpus_per_node
    return Pool(nodes, gpus) if nodes == 1 or not width else Pool(gpus // width, width)
