"""Writing a checkpoint as a Hugging Face model folder, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from rlrun.backends.weights import Converter
from rlrun.config.schema import Run
from rlrun.findings import RlrunError, error
from rlrun.probe import hub
from rlrun.runtime import processes
from rlrun.runtime.checkpoints import flush_to_disk
from rlrun.runtime.files import follow_umask, try_lock, write_atomically
from rlrun.runtime.mailbox import Outcome
from rlrun.store.checkpoints import Source
from rlrun.store.launch_spec import container_runtime, pyxis_options, shared_paths

_STANDARD_ERROR = 2
_MODEL, _HELD = "model", "checkpoints"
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


class ConversionError(RlrunError):
    """The converter ran, and gave no model."""


def export(source: Source, target: Path, *, merge_lora: bool = True) -> None:
    """Export a checkpoint to `target`. The converter's output goes to standard error."""
    target = Path(os.path.realpath(target))
    _check(source, target, merge_lora)
    work = target.with_name(f".{target.name}.exporting")
    partial = work / _MODEL
    source.converter(partial, merge_lora=merge_lora)  # A refusal comes before anything is written.
    try:
        with _scratch_folder(work, target) as lock:
            checkpoint = _held(source, work / _HELD)
            converter = source.converter(partial, copy=checkpoint, merge_lora=merge_lora)
            in_allocation = "SLURM_JOB_ID" in os.environ
            command = write_conversion(source.run, converter, work, [source.run_dir], in_allocation=in_allocation)
            fault = _convert(command, lock) or _missing_output(partial, merge_lora)
            if not source.layout.is_complete(checkpoint):
                fault = "the checkpoint was removed meanwhile"
            if fault:
                message = f"Step {source.checkpoint.step} of {source.run_dir.name} was not exported: {fault}."
                raise ConversionError(error("export-failed", message))
            follow_umask(partial)
            flush_to_disk(partial)
            partial.rename(target)
    except OSError as problem:
        message = f"{target} cannot be written: {problem.strerror}. Use another folder."
        raise RlrunError(error("unwritable-target", message)) from problem


def preparation_script(
    command: Sequence[str], weights: str, partial: Path, result: Path, proof: str, spent: Sequence[Path] = ()
) -> str:
    """Return the script that converts weights before a job's first attempt.

    The command fills `partial`, which must then hold the file `proof`. That folder lies beside the result, and its name
    begins with a dot and the result's. `spent` is removed afterwards.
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
    if os.path.isabs(converter.runner[0]):  # Frameworks call `ninja` and `nvcc` by name.
        lines.append(f'export PATH={shlex.quote(os.path.dirname(converter.runner[0]))}:"$PATH"')
    lines += [f"export {name}={shlex.quote(value)}" for name, value in converter.variables.items()]
    lines.append(f"exec {shlex.join([*converter.runner, entrypoint, *converter.args])}")
    write_atomically(work / _SCRIPT_FILE, "\n".join(lines) + "\n")
    return [*_container(run, [*folders, work], in_allocation), "sh", str(work / _SCRIPT_FILE)]


def _check(source: Source, target: Path, merge_lora: bool) -> None:
    if not merge_lora and not source.run.model.lora.rank:
        message = f"{source.run_dir.name} trained all weights, so it has no adapters. Leave --adapters out."
        raise RlrunError(error("usage", message))
    with contextlib.suppress(OSError):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            message = f"{target} exists, and an export replaces nothing. Use a new or an empty folder."
            raise RlrunError(error("target-exists", message))
    if target.is_relative_to(source.checkpoint.path.parent.resolve()):
        message = f"{target} is among the run's checkpoints, which get pruned. Use a folder outside them."
        raise RlrunError(error("unwritable-target", message))


@contextlib.contextmanager
def _scratch_folder(work: Path, target: Path) -> Iterator[BinaryIO]:
    """Lock and empty a work folder, which lies beside the target so that a rename ends the export."""
    work.mkdir(parents=True, exist_ok=True)
    if (lock := try_lock(work / "lock")) is None:
        raise RlrunError(error("target-exists", f"Another export is writing {target}. Use another folder, or wait."))
    with lock:
        try:
            for name in (_MODEL, _HELD):
                shutil.rmtree(work / name, ignore_errors=True)
            yield lock
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _held(source: Source, folder: Path) -> Path:
    # Hard links outlast a live run's pruning. Where none can be made, a copy would cost more than a second try.
    try:
        return source.copy_into(folder, with_optimizer=False, only_links=True)
    except OSError:
        return source.checkpoint.path


def _convert(command: list[str], lock: BinaryIO) -> str | None:
    """Run the converter, and return why it failed, if it did."""
    try:
        # It shares the lock, so that no second export begins while anything of this one still writes.
        process = processes.start(command, _STANDARD_ERROR, keep=[lock.fileno()], adopts=False)
    except OSError as problem:
        return f"{command[0]} could not be started ({problem.strerror})"
    try:
        status = process.wait()
    finally:
        processes.stop(process)
    return Outcome.of("the converter", status).reason if status else None


def _missing_output(folder: Path, merge_lora: bool) -> str | None:
    if merge_lora:
        missing = hub.missing_parts(folder, weights=True, tokenizer=False)
    else:
        missing = [name for name in ("adapter_config.json", "adapter_model.*") if not any(folder.glob(name))]
    return f"the converter wrote no {' and no '.join(missing)}" if missing else None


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
