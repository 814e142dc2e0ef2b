"""The command that runs a converter, in its backend's interpreter and container."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from rlrun.backends.weights import Converter
from rlrun.config.schema import Run
from rlrun.runtime.files import write_atomically
from rlrun.store.recipe import container_runtime, pyxis_options, shared_paths

_SCRIPT_FILE = "convert.sh"
_PREPARE = """\
# Converts weights, unless another run has done so, and then runs its arguments.
set -e
convert() {{
  flock -n 9 2>/dev/null || [ $? != 1 ] || echo "Waiting for the run that is converting the same weights."
  # Without locks, each run converts for itself, and what looks left over may be another's work.
  if flock 9 2>/dev/null; then rm -rf {unfinished}*; fi
  [ ! -d {result} ] || return 0
  echo {announcement}
  rm -rf {partial}
  {command}
  [ -f {partial}/{proof} ] || {{ echo "The converter wrote no {proof}." >&2; exit 1; }}
  chmod -R +r {partial} || true  # As far as the umask allows: safetensors writes for its owner alone.
  find {partial} -type f -exec sync {{}} + || true
  [ -d {result} ] || mv {partial} {result}
}}
mkdir -p {home}
convert 9>>{lock}
rm -rf {spent}
exec "$@"
"""


def preparation_script(
    command: Sequence[str], weights: str, partial: Path, result: Path, proof: str, spent: Sequence[Path] = ()
) -> str:
    """For a job's first attempt. The command fills `partial`, which must then hold the file `proof`.

    That folder lies beside the result, and its name begins with a dot and the result's. `spent` goes afterwards.
    """
    paths = {"partial": partial, "result": result, "home": result.parent, "lock": result.with_suffix(".lock")}
    paths["unfinished"] = result.with_name(f".{result.name}")
    return _PREPARE.format(
        announcement=shlex.quote(f"Converting the weights of {weights}."),
        command=shlex.join(command),
        proof=proof,
        spent=shlex.join(map(str, [partial, *spent])),
        **{name: shlex.quote(str(path)) for name, path in paths.items()},
    )


def write_conversion(
    run: Run, converter: Converter, work: Path, folders: Sequence[Path], *, in_allocation: bool
) -> list[str]:
    """Put a converter's files in the folder `work`, and return the command that runs it. It also sees `folders`."""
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
    return [*_container(run, [*folders, work], in_allocation), "sh", str(work / _SCRIPT_FILE)]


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
    return ["srun", "--nodes=1", "--ntasks=1", "--export=ALL", *asked, *pyxis_options(run, mounts)]
