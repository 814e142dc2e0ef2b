"""What a run asks of sbatch."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rlrun.config.overrides import format_value, removal
from rlrun.config.schema import Run
from rlrun.findings import Finding, error

CPUS_PER_GPU, CPUS_WITHOUT_GPUS = 8, 4

Options = dict[str, str | None]
"""By long name, without dashes. None is a bare flag."""

_FROM_KEYS = {
    **{name: f"launcher.{name}" for name in ("account", "partition", "qos", "constraint", "time")},
    "mem": "launcher.memory",
    "cpus-per-task": "launcher.cpus_per_node",
    "nodes": "hardware.nodes",
}
_RESERVED = (
    *("array", "chdir", "clusters", "error", "no-requeue", "ntasks", "ntasks-per-node", "open-mode", "output"),
    *("parsable", "quiet", "requeue", "signal", "test-only", "wait", "wrap"),
)
_OTHER_WAYS_TO_ASK_FOR_GPUS = {"gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"}


def options_of(run: Run) -> Options:
    extra, gpus = _extra(run), run.hardware.gpus_per_node
    options: Options = {"nodes": str(run.hardware.nodes), "ntasks-per-node": "1"}
    if gpus and not (extra.keys() & _OTHER_WAYS_TO_ASK_FOR_GPUS or "gpu" in (extra.get("gres") or "")):
        options["gpus-per-node"] = str(gpus)
    if not extra.keys() & {"exclusive", "cpus-per-gpu"}:
        options["cpus-per-task"] = str(gpus * CPUS_PER_GPU or CPUS_WITHOUT_GPUS)
    options |= {name: str(run.value(key)) for name, key in _FROM_KEYS.items() if run.value(key) is not None}
    # `false` takes back one of rlrun's own, such as the GPUs on a cluster that does not schedule them.
    dropped = {_long_name(name) for name, value in run.launcher.sbatch.items() if str(value).lower() == "false"}
    return {name: value for name, value in (options | extra).items() if name not in dropped}


def check(run: Run) -> Iterator[Finding]:
    for typed in run.launcher.sbatch:
        key, name = f"launcher.sbatch.{typed}", _long_name(typed)
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            yield error("unknown-key", f"{key} is not an option's long name, such as launcher.sbatch.exclude.", key)
        elif name in _FROM_KEYS:
            yield error("sbatch-option-taken", f"{key} is set by {_FROM_KEYS[name]}. Set only that.", key)
        elif name in _RESERVED:
            message = f"{key} is managed by rlrun, which needs it to follow and requeue a run."
            yield error("sbatch-option-taken", message, key, fix=[removal(key)])
    for name, value in options_of(run).items():
        if value and not value.isprintable():
            key = _FROM_KEYS.get(name, f"launcher.sbatch.{name}")
            yield error("bad-value", f"{key} is {format_value(ascii(value)[1:-1])}, but must be one line of text.", key)


def _extra(run: Run) -> Options:
    given = {_long_name(name): str(value) for name, value in run.launcher.sbatch.items()}
    return {name: None if text.lower() == "true" else text for name, text in given.items() if text.lower() != "false"}


def _long_name(name: str) -> str:
    return name.replace("_", "-")
