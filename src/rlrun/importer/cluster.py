"""Translate a script's #SBATCH lines and wrappers (sbatch, srun, torchrun, Ray) into Run keys."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from rlrun.importer.launch import Program
from rlrun.importer.shell.evaluator import Call, Job
from rlrun.importer.shell.source import Place, too_large, unreadable
from rlrun.importer.shell.state import Field

MAX_RUNS = 256

_SHORT = {
    "A": "account", "p": "partition", "q": "qos", "C": "constraint", "t": "time", "N": "nodes", "G": "gpus",
    "c": "cpus-per-task", "n": "ntasks", "J": "job-name", "o": "output", "e": "error", "a": "array", "w": "nodelist",
    "x": "exclude", "D": "chdir", "d": "dependency", "M": "clusters", "L": "licenses",
}  # fmt: skip
_PLAIN = {**{name: name for name in ("account", "partition", "qos", "constraint", "time")}, "mem": "memory"}
_MANAGED = re.compile(
    r"job-name|output|error|array|chdir|nodes|ntasks.*|tasks-per-node|gpus.*|gres|cpus-per-(task|gpu)|open-mode"
    r"|(no-)?requeue|signal|export|wait|wrap|parsable|quiet|verbose"
)
"""Options that follow from the hardware, or that rlrun needs for itself."""
_THIS_MACHINE = re.compile(r"(\w+://)?(127\.0\.0\.1|localhost|0\.0\.0\.0|auto)\b")
_LAUNCHER_VARIABLES = re.compile(
    r"SLURM_\w+|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|MASTER_(ADDR|PORT)|(NODE_|LOCAL_)?RANK|WORLD_SIZE|RAY_(\w+_)?ADDRESS"
    r"|HOME|USER|ip_head"
)


def is_set_by_launcher(variable: str) -> bool:
    """Tell whether rlrun or the cluster sets a variable for each job and node."""
    return bool(_LAUNCHER_VARIABLES.fullmatch(variable))


def sbatch_options(text: str, script: str) -> dict[str, str | bool]:
    """Parse the #SBATCH lines. Like sbatch, stop at the first command."""
    options: dict[str, str | bool] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        try:
            words = shlex.split(line.removeprefix("#SBATCH"), comments=True) if line.startswith("#SBATCH") else []
        except ValueError as problem:
            raise unreadable(Place(script, number), "this quote is never closed.") from problem
        options |= _options(words)
    return options


def wrapped_jobs(call: Call, given: Mapping[str, str]) -> list[Job]:
    """Read `sbatch --wrap COMMAND` as a job, or as one for each task of its array."""
    start = next((at for at, word in enumerate(call.words) if os.path.basename(word) == "sbatch"), None)
    options = {} if start is None or call.words[0] == "ssh" else _options(call.words[start + 1 :])
    if not isinstance(text := options.get("wrap"), str):
        return []
    command = Field(text, next(field.place for field in call.fields if field.text.endswith(text)))
    exported = (item.partition("=") for item in str(options.get("export", "")).split(","))
    variables = {name: value for name, equals, value in exported if equals}
    directory = str(options.get("chdir", "."))
    return [
        Job(command, options, variables | {name: value for name, value in task.items() if name not in given}, directory)
        for task in task_variables(options, given, call.place)
    ]


def task_variables(options: Mapping[str, str | bool], given: Mapping[str, str], place: Place) -> list[dict[str, str]]:
    """Return the variables that SLURM would set in each task of a job's array, or in the job if it has none."""
    tasks = [] if "SLURM_ARRAY_TASK_ID" in given else _array_tasks(options, place)
    variables = _slurm_variables(allocation(options))
    return [{**variables, "SLURM_ARRAY_TASK_ID": str(task)} for task in tasks] or [variables]


def _options(words: Iterable[str]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    name = ""
    for word in words:
        if match := re.fullmatch(r"--([\w-]+)(?:=(.*))?|-(\w)=?(.+)?", word, re.DOTALL):
            name = match[1] or _SHORT.get(match[3], "")
            options[name] = match[2] or match[4] or True
        elif options.get(name) is True:
            options[name] = word
    options.pop("", None)
    return options


def _array_tasks(options: Mapping[str, str | bool], place: Place) -> list[int]:
    tasks: list[int] = []
    ranges = str(options.get("array", "")).split("%")[0]
    if "\0" in ranges:
        raise unreadable(place, "only a run could tell the array's tasks. Add --env SLURM_ARRAY_TASK_ID=N for one.")
    for first, last, step in re.findall(r"(\d{1,9})(?:-(\d{1,9})(?::(\d{1,9}))?)?", ranges):
        numbers = range(int(first), int(last or first) + 1, int(step or 1) or 1)
        if len(tasks) + len(numbers) > MAX_RUNS:
            raise too_large(place, f"the array has over {MAX_RUNS} tasks")
        tasks += numbers
    return tasks


def allocation(options: Mapping[str, str | bool]) -> dict[str, Any]:
    if not options:
        return {}
    nodes = _count(options.get("nodes", "1"))
    gpu_option = options.get("gpus-per-node") or options.get("gres") or options.get("gpus")
    request = re.search(r"(?:^|gpu:)(?:([A-Za-z][\w.-]*):)?(\d+)", str(gpu_option))
    gpus = _count(request[2]) if request else None
    if gpus and "gpus-per-node" not in options and "gres" not in options:
        gpus = gpus // nodes if nodes else None
    cpus, tasks = _count(options.get("cpus-per-task")), _count(options.get("ntasks-per-node")) or 1
    values = {
        "hardware.nodes": nodes,
        "hardware.gpus_per_node": gpus,
        "hardware.gpu": request[1].lower() if request and request[1] and request[1] != "gpu" else None,
        "launcher.name": "slurm",
        "launcher.cpus_per_node": cpus * tasks if cpus else (_count(options.get("cpus-per-gpu")) or 0) * (gpus or 0),
        **{f"launcher.{key}": str(options[name]) for name, key in _PLAIN.items() if name in options},
        **{
            f"launcher.sbatch.{name}": value
            for name, value in options.items()
            if not (name in _PLAIN or _MANAGED.fullmatch(name))
        },
    }
    return {key: value for key, value in values.items() if value}


def ray_node(calls: Iterable[Call]) -> dict[str, Any]:
    """Return the GPUs of a node, if every `ray start` that gives them agrees."""
    starts = (call.words for call in calls if "ray" in call.words and "start" in call.words)
    sizes = {_count(_options(words).get("num-gpus")) for words in starts} - {None, 0}
    return {"hardware.gpus_per_node": sizes.pop()} if len(sizes) == 1 else {}


def _slurm_variables(values: Mapping[str, Any]) -> dict[str, str]:
    """Return the variables that SLURM would set in a job with this allocation."""
    names = {
        "hardware.nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
        "hardware.gpus_per_node": ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"),
    }
    return {name: str(values[key]) for key, own in names.items() if key in values for name in own}


def wrapper_settings(program: Program, *, starts_ray: bool) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, name in (("hardware.nodes", "--nnodes"), ("hardware.gpus_per_node", "--nproc-per-node")):
        if text := program.option("torchrun", name) or program.option("torch.distributed.run", name):
            values[key] = _count(text) or text
    address = program.option("ray", "--address")
    if any(word.endswith("srun") for word in program.wrappers):
        values["launcher.name"] = "slurm"
    elif address and not (starts_ray or _THIS_MACHINE.match(address)):
        values |= {"launcher.name": "ray", "launcher.address": address}
    if program.python and program.python.startswith(("/", "\0")):
        values["backend.python"] = program.python
    images = (word for word in program.wrappers if word.endswith(".sif"))
    if image := program.option("srun", "--container-image") or next(images, None):
        values["backend.container"] = image
        if mounts := program.option("srun", "--container-mounts") or program.option("exec", "--bind", "-B"):
            values["backend.mounts"] = mounts.split(",")
    return values


def _count(text: object) -> int | None:
    return int(text) if isinstance(text, str) and re.fullmatch(r"[1-9]\d{0,6}", text) else None
