"""The command that runs a converter, in its backend's interpreter and container."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from rlrun.backends.weights import Converter
from rlrun.config.schema import Run
from rlrun.runtime.files import write_atomically
from rlrun.store.recipe import container_runtime, shared_paths
from rlrun.store.source import Source

_SCRIPT_FILE = "convert.sh"


def write_conversion(source: Source, converter: Converter, work: Path, *, in_allocation: bool) -> list[str]:
    """Put a converter's files in the folder `work`, and return the command that runs it."""
    entrypoint = converter.entrypoint
    if isinstance(entrypoint, Path):
        write_atomically(work / entrypoint.name, entrypoint.read_bytes())
        entrypoint = str(work / entrypoint.name)
    lines = ["set -e", f"cd {shlex.quote(converter.directory or str(work))}"]
    if os.path.isabs(python := converter.runner[0]):  # Frameworks call `ninja` and `nvcc` by name.
        lines.append(f'export PATH={shlex.quote(os.path.dirname(python))}:"$PATH"')
    lines += [f"export {name}={shlex.quote(value)}" for name, value in converter.variables.items()]
    lines.append(f"exec {shlex.join([*converter.runner, entrypoint, *converter.args])}")
    write_atomically(work / _SCRIPT_FILE, "\n".join(lines) + "\n")
    return [*_container(source.run, [source.run_dir, work], in_allocation), "sh", str(work / _SCRIPT_FILE)]


def _container(run: Run, folders: Sequence[Path], in_allocation: bool) -> list[str]:
    runtime, launcher = container_runtime(run), run.launcher
    if runtime is None:
        return []
    # A folder that was moved names a root that may be gone, and nothing can be mounted from there.
    paths = [*filter(os.path.exists, [*shared_paths(run), *map(str, folders)]), *run.backend.mounts]
    mounts = list(dict.fromkeys(path if ":" in path else f"{path}:{path}" for path in paths))
    if runtime == "apptainer":
        gpus = ["--nv"] if run.hardware.gpus else []
        return ["apptainer", "exec", *gpus, *(f"--bind={mount}" for mount in mounts), str(run.backend.container)]
    request = {
        "account": launcher.account,
        "partition": launcher.partition,
        "qos": launcher.qos,
        "time": launcher.time,
        "mem": launcher.memory,
        "gpus-per-node": min(1, run.hardware.gpus),
    }
    asked = [] if in_allocation else [f"--{name}={value}" for name, value in request.items() if value]
    image = [f"--container-image={run.backend.container}", f"--container-mounts={','.join(mounts)}"]
    return ["srun", "--nodes=1", "--ntasks=1", "--export=ALL", *asked, *image]
