"""What users of hydra-submitit-launcher type, in rlrun's keys."""

from __future__ import annotations

_LAUNCHERS = {"submitit_slurm": "slurm", "submitit_local": "local", "basic": "local"}
_KEYS = {
    **{name: f"launcher.{name}" for name in ("account", "partition", "qos", "constraint", "setup")},
    **{name: f"launcher.sbatch.{name}" for name in ("comment", "exclude", "nodelist", "gres", "mem_per_gpu")},
    "nodes": "hardware.nodes",
    "gpus_per_node": "hardware.gpus_per_node",
    "timeout_min": "launcher.time",
    "array_parallelism": "launcher.max_parallel",
    "cpus_per_task": "launcher.cpus_per_node",
    "max_num_timeout": "launcher.retries",
    "srun_args": "launcher.srun",
    "mem_gb": "launcher.memory",
    "signal_delay_s": "launcher.save_margin",
    "additional_parameters": "launcher.sbatch",
}
_UNITS = {"mem_gb": "G", "signal_delay_s": "s"}


def translated(override: str) -> str:
    """Any other override is returned as it is."""
    key, equals, value = override.lstrip("+").partition("=")
    if key == "hydra/launcher" and equals:
        return f"launcher={_LAUNCHERS.get(value, value)}"
    if not (key.startswith("hydra.launcher.") and equals):
        return override
    name, dot, inner = key.removeprefix("hydra.launcher.").partition(".")
    unit = _UNITS.get(name, "") if value.isdigit() else ""
    return f"{_KEYS.get(name, f'launcher.{name}')}{dot}{inner}={value}{unit}"
