"""What verl asks of Ray. It checks only the total of GPUs, and waits for ever for anything else."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator

from rlrun.backends.mapping import Setting
from rlrun.backends.verl import layout, native
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, error

_STORAGE_UNITS, _USUAL_STORAGE_UNITS = "transfer_queue.backend.SimpleStorage.num_data_storage_units", 8
_CPUS_PER_GPU = 3
"""verl/single_controller/ray/base.py, ResourcePoolManager.max_colocate_count."""
_SIZES = re.compile(r"ray_init\.(num_[cg]pus|resources|object_store_memory)")
_OTHER_POOLS = ("reward.reward_model.enable_resource_pool", "distillation.enabled")


def is_started_by_verl(run: Run) -> bool:
    return bool(_sizing_keys(run)) and run.hardware.nodes == 1


def proposed(run: Run) -> Iterator[Setting]:
    """Left to itself, `ray.init` counts the machine's cores, which may be too few, or far more than a job may use."""
    if is_started_by_verl(run) and run.launcher.name != "ray":
        yield Setting(_init_key(run, "num_cpus"), _ample_cpus(run), ("hardware.gpus_per_node",))


def check(run: Run) -> Iterator[Finding]:
    if run.hardware.nodes > 1 or run.launcher.name == "ray":
        yield from _joining(run)
    elif 0 < native.count(run, name := _init_key(run, "num_gpus")) < run.hardware.gpus:
        message = (
            f"{native.key(name)}={run.native_args[name]} gives Ray fewer GPUs than the run's {run.hardware.gpus}. "
            f"Use {native.setting(name, run.hardware.gpus)}."
        )
        yield error("ray-too-small", message, native.key(name), "hardware.gpus_per_node")
    if run.launcher.name != "ray":
        yield from _cpus(run)
        # verl/trainer/ppo/v1/trainer_base.py, _init_resource_pool_mgr.
        for name in filter(run.native_args.get, _OTHER_POOLS):
            message = (
                f"{native.key(name)} asks Ray for a pool of its own, but the policy takes all {run.hardware.gpus} GPUs "
                f"of the job. Use {native.removal(name)}, or launcher=ray on a cluster with GPUs to spare."
            )
            yield error("ray-too-small", message, native.key(name), "hardware.nodes")


def _joining(run: Run) -> Iterator[Finding]:
    """ray/_private/worker.py, init."""
    for name in _sizing_keys(run):
        message = f"verl joins a cluster here, so ray.init would refuse {native.key(name)}. Add {native.removal(name)}."
        yield error("ray-already-sized", message, native.key(name))
    if run.hardware.nodes > 1 and run.native_args.get(name := _init_key(run, "address")) == "local":
        message = (
            f"With {native.key(name)}=local, verl starts a Ray of its own, and sees one of the {run.hardware.nodes} "
            f"nodes. Use {native.removal(name)}."
        )
        yield error("ray-too-small", message, native.key(name), "hardware.nodes")


def _cpus(run: Run) -> Iterator[Finding]:
    if is_started_by_verl(run):
        name = _init_key(run, "num_cpus")
        key, cpus, fix = native.key(name), native.count(run, name), native.setting(name, _ample_cpus(run))
    else:
        key, words = "launcher.ray_start", run.launcher.ray_start
        sizes = {word: int(found[1]) for word in words if (found := re.fullmatch(r"--num-cpus=(\d{1,9})", word))}
        cpus = [0, *sizes.values()][-1]
        fix = shlex.quote(
            f"{key}={format_value([*(w for w in words if w not in sizes), f'--num-cpus={_ample_cpus(run)}'])}"
        )
    if 0 < cpus < _least_cpus(run):
        message = (
            f"{key} gives Ray {cpus} CPUs a node, but verl reserves {_least_cpus(run)}, and would wait for them for "
            f"ever. They are only a count, and may be more than the cores. Use {fix}."
        )
        yield error("ray-too-small", message, key)


def _least_cpus(run: Run) -> int:
    """Those beside each GPU, and a node's share of the task runner and of the queue's controller and storage units."""
    gpus = run.hardware.gpus_per_node
    if layout.is_legacy(run):
        return gpus + 1
    has_queue = run.native_args.get("trainer.use_v1", True)
    actors = 1 + (1 + native.count(run, _STORAGE_UNITS, _USUAL_STORAGE_UNITS) if has_queue else 0)
    return _CPUS_PER_GPU * gpus + -(-actors // run.hardware.nodes)


def _ample_cpus(run: Run) -> int:
    return _least_cpus(run) + run.hardware.gpus_per_node + 6


def _init_key(run: Run, name: str) -> str:
    return f"ray_init.{name}" if layout.is_legacy(run) else f"ray_kwargs.ray_init.{name}"


def _sizing_keys(run: Run) -> list[str]:
    return [name for name in run.native_args if _SIZES.search(name)]
