"""Runs that have saved checkpoints, without torch: the files are in the embedded trainer's layout, and hold text."""

from rlrun.runtime.state import State, write_state
from rlrun.store.freeze import freeze
from tests.helpers import TINY, job, write


def save(run_dir, step):
    for name in ("model.safetensors", "config.json", "tokenizer.json", "trainer.pt"):
        write(run_dir / f"checkpoints/step_{step:06d}" / name, f'{{"step": {step}}}')
    write(run_dir / "checkpoints/latest", str(step))


def stored(*overrides, saved=(2, 4), base=TINY):
    """The folder of a finished run."""
    frozen = job(*base, f"run.steps={max(saved, default=1)}", *overrides)
    freeze(frozen, fresh=False)
    for step in saved:
        save(frozen.directory, step)
    write_state(frozen.directory, State("done", 1))
    return frozen.directory


def program(name, text):
    """A stand-in for a backend's interpreter. Its arguments are `-m MODULE CHECKPOINT TARGET`."""
    path = write(name, f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path
