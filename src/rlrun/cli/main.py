"""The `rlrun` and `train` commands."""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from rlrun import __version__
from rlrun.cli import output
from rlrun.findings import RlrunError, did_you_mean, error

COMMANDS = {
    "train": "plan a run or a sweep, and launch it",
    "explain": "show each value, where it came from and what it became",
    "diff": "compare two runs, or two sets of overrides, by meaning",
    "try": "show a prompt as the model will see it, and the reward of some responses",
    "list": "show the config groups and their options",
    "status": "show the state of runs, how they are learning, and why they failed",
    "samples": "show what a run's model wrote, and how it was scored",
    "logs": "print or follow the output of runs",
    "cancel": "stop runs, queued or running",
    "resume": "start stopped runs again, as they were frozen",
    "report": "compare runs: a table, CSV, JSON or a page with plots",
    "export": "write a checkpoint as a Hugging Face model folder",
    "doctor": "check the site: installs, SLURM, paths and variables",
    "fetch": "download data sets, for a site that is offline",
    "clean": "list what runs take on disk, and delete their older checkpoints",
    "import": "turn a launch script into an experiment, without running it",
    "init": "write a commented site file",
    "completion": "print the Tab completion script for bash or zsh",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `arguments`, act as the whole program and read `sys.argv`."""
    if arguments is None:
        _reduce_garbage_collection()
        arguments = sys.argv[1:]
    try:
        status = _dispatch(arguments)
        sys.stdout.flush()
    except RlrunError as problem:
        if "--json" in arguments:
            output.print_runs_json([], problem.findings)
        else:
            output.print_findings(problem.findings, sys.stderr)
        return output.REFUSED
    except KeyboardInterrupt:
        return output.INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status


def train() -> int:
    _reduce_garbage_collection()
    return main(["train", *sys.argv[1:]])


def _reduce_garbage_collection() -> None:
    """Collect rarely, and not at exit: modules and plans live until then, so there is almost no garbage to find."""
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)


def _dispatch(arguments: Sequence[str]) -> int:
    command, *rest = arguments or ["--help"]
    if command == "--version":
        print(f"rlrun {__version__}")
        return 0
    if command in ("-h", "--help"):
        listing = "\n".join(f"  {name:12}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: rlrun COMMAND [--help] ...\n\n{listing}\n\n`train` is short for `rlrun train`.")
        return 0
    if command not in COMMANDS:
        hint = did_you_mean(command, COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise RlrunError(error("usage", f"{command} is not a command.{hint}"))
    output.tolerate_any_text()
    module = importlib.import_module(f"rlrun.cli.commands.{command}")
    return int(module.run(module.parser().parse(rest)))
