"""A small job that runs a command once other jobs have ended. It starts a halving's next round."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from rlrun.config.schema import Run
from rlrun.launch.slurm import client
from rlrun.launch.slurm.array import bash_word, options_of, setup_lines

_SHARED = ("account", "partition", "qos", "reservation", "wckey", "comment")
_SMALL = ("--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--time=10", "--export=ALL", f"--output={os.devnull}")
_ASKS = (("--mem=2G",), (), ("--gpus-per-node=1",))
"""Some clusters count no memory, and some take no job without a GPU."""
_RETRY = f'[ $? != {os.EX_TEMPFAIL} ] || [ "${{SLURM_RESTART_COUNT:-0}}" -ge 500 ] || scontrol requeue "$SLURM_JOB_ID"'
"""While sbatch fails or the queue is full. SLURM starts a requeued job after about two minutes."""


def submit(after: Sequence[str], run: Run, command: Sequence[str], log: Path) -> bool:
    """Queue the command in place of any that waits to write to this log. Return whether SLURM took it."""
    name = f"{log.stem}.next.{hashlib.sha256(os.fsencode(log)).hexdigest()[:8]}"
    arrays = dict.fromkeys(job_id.partition("_")[0] for job_id in after)
    options = [f"--{option}={value}" for option, value in options_of(run).items() if option in _SHARED]
    options += [*_SMALL, f"--job-name={name}", f"--dependency=afterany:{':'.join(arrays)}", "--requeue"]
    lines = ["#!/bin/bash", f"exec >>{bash_word(str(log))} 2>&1", *setup_lines(run), " ".join(map(bash_word, command))]
    lines += [_RETRY]
    for asks in _ASKS:
        with contextlib.suppress(client.SlurmError):
            own = [f"--user={os.getuid()}", f"--name={name}", "--states=PENDING"]
            earlier = client.call(["squeue", "--noheader", "--all", *own, "--format=%i"]).split()
            client.call(["sbatch", *options, *asks], "\n".join(lines) + "\n")
            with contextlib.suppress(client.SlurmError):  # One too many finds nothing left to do.
                if earlier:
                    client.call(["scancel", "--quiet", "--state=PENDING", *earlier])
            return True
    return False
