"""The sbatch options that a run requests, and the script that submits the runs of one resource shape."""

from __future__ import annotations

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlrun.config.overrides import format_value, removal
from rlrun.config.schema import Run
from rlrun.findings import Finding, error
from rlrun.runtime.launch_spec import SCRIPT_FILE
from rlrun.runtime.state import STATE_FILE
from rlrun.store.job import Job
from rlrun.store.submissions import SUBMISSIONS_FOLDER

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
_SETUP = '{{ :\n{line}\n}} || {{ echo "Line {number} of launcher.setup failed." >&2; exit 1; }}'
_START = """\
trap : TERM  # The supervisor gets it too, and may have a checkpoint to wait for.
sh "$run/{script}" --ticket={ticket}
status=$?
# A supervisor that was killed cannot ask to come back.
if [ $status = 137 ] && grep -q '"state": "running"' "$run/{state}"; then
  scontrol requeue "{job}"
fi
exit $status
"""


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


def check_options(run: Run) -> Iterator[Finding]:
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


@dataclass(frozen=True)
class Array:
    """A SLURM array of runs. With one run, it is a plain job."""

    jobs: Sequence[Job]
    ticket: str
    defaults: Options = field(default_factory=dict)
    """What it asks for where its runs do not say."""
    first: int | None = None
    """How many of its tasks are submitted, if not all."""

    @property
    def root(self) -> Path:
        return self.jobs[0].directory.parent

    @property
    def is_array(self) -> bool:
        return len(self.jobs) > 1

    def options(self, after: str | None = None) -> Options:
        first = self.jobs[0]
        asked = options_of(first.run) | self.defaults
        label = asked.pop("job-name", None) or (first.sweep.name if first.sweep and self.is_array else first.name)
        options: Options = {"job-name": f"{re.sub(r'[^A-Za-z0-9_.:+-]+', '_', label)[:80]}.{self.ticket}", **asked}
        if self.is_array:
            cap = first.run.launcher.max_parallel
            options["array"] = f"0-{(self.first or len(self.jobs)) - 1}" + (f"%{cap}" if cap else "")
        if after:
            options["dependency"] = ",".join(filter(None, [asked.get("dependency"), f"afterany:{after}"]))
        log = self._log("%a") if self._is_valid_log_root() else os.devnull
        return {**options, "output": log, "open-mode": "append", "requeue": None}

    def arguments(self, after: str | None = None) -> list[str]:
        """Return the script's options as arguments, since `SBATCH_*` variables override its lines but not these."""
        flags = (f"--{name}" if value is None else f"--{name}={value}" for name, value in self.options(after).items())
        return [f"--chdir={self.root}", *flags]

    def script(self, after: str | None = None) -> str:
        lines = ["#!/bin/bash", *(_directive(name, value) for name, value in self.options(after).items()), ""]
        if not self._is_valid_log_root():
            lines += [f"exec >>{self._log('$SLURM_ARRAY_TASK_ID')} 2>&1"]
        lines += setup_lines(self.jobs[0].run)
        if self.is_array:
            lines += [f"ids=({' '.join(job.id for job in self.jobs)})"]
            lines += [f"run={bash_word(str(self.root))}/${{ids[$SLURM_ARRAY_TASK_ID]}}"]
        else:
            lines += [f"run={bash_word(str(self.jobs[0].directory))}"]
        job = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if self.is_array else "$SLURM_JOB_ID"
        return "\n".join([*lines, _START.format(script=SCRIPT_FILE, ticket=self.ticket, state=STATE_FILE, job=job)])

    def _log(self, task: str) -> str:
        """Return a task's log file, relative to --chdir."""
        return f"{SUBMISSIONS_FOLDER}/{self.ticket}/{task if self.is_array else 0}.log"

    def _is_valid_log_root(self) -> bool:
        # SLURM reads these as a pattern even in the folder that the log's name is relative to.
        return not {"%", "\\"} & set(str(self.root))


def setup_lines(run: Run) -> list[str]:
    lines = [_SETUP.format(line=line, number=number) for number, line in enumerate(run.launcher.setup, 1)]
    return [f"cd {bash_word(os.getcwd())}", *lines, "set +e"] if lines else []


def by_shape(jobs: Sequence[Job]) -> list[list[Job]]:
    shapes = defaultdict(list)
    for job in jobs:
        launcher = job.run.launcher
        shapes[job.directory.parent, launcher.max_parallel, *launcher.setup, *options_of(job.run).items()].append(job)
    return list(shapes.values())


def _extra(run: Run) -> Options:
    given = {_long_name(name): str(value) for name, value in run.launcher.sbatch.items()}
    return {name: None if text.lower() == "true" else text for name, text in given.items() if text.lower() != "false"}


def _long_name(name: str) -> str:
    return name.replace("_", "-")


def _directive(name: str, value: str | None) -> str:
    # sbatch has quoting rules of its own: a backslash escapes, also between quotes.
    if value is None:
        return f"#SBATCH --{name}"
    is_plain = re.fullmatch(r"[\w%+,./:=@-]+", value, re.ASCII)
    return f"#SBATCH --{name}=" + (value if is_plain else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"')


def bash_word(text: str) -> str:
    # sbatch refuses a script with a DOS line end in it, even between quotes.
    if text.isascii() and text.isprintable():
        return shlex.quote(text)
    escaped = re.sub(rb"[^\w/.-]", lambda byte: b"\\x%02x" % ord(byte[0]), os.fsencode(text))
    return f"$'{escaped.decode()}'"
