"""A process that runs beside the trainer, such as a metrics uploader. Nothing that it does can stop training."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from rlrun.runtime import processes
from rlrun.runtime.launch_spec import LaunchSpec
from rlrun.runtime.processes import Relay
from rlrun.runtime.secrets import secret_values

LOG_FILE = "companion.log"
FINISH_SECONDS = 60.0


@contextlib.contextmanager
def accompanied(run_dir: Path, spec: LaunchSpec) -> Iterator[list[int]]:
    """Run the companion, if there is one, and yield its process id. Closing its input tells it to finish."""
    with contextlib.ExitStack() as stack:
        pids = []
        if spec.companion:
            try:
                log = stack.enter_context((run_dir / LOG_FILE).open("ab"))
                relay = stack.enter_context(contextlib.closing(Relay(log, secret_values(spec.secrets).values())))
                companion = subprocess.Popen(
                    spec.companion,
                    stdin=subprocess.PIPE,
                    stdout=relay.inlet,
                    stderr=relay.inlet,
                    cwd=run_dir,
                    start_new_session=True,
                )
                stack.callback(_finish, companion)
                pids.append(companion.pid)
            except OSError as problem:
                print(f"{spec.companion[0]} could not be started: {problem}", file=sys.stderr)
        yield pids


def _finish(companion: processes.Process) -> None:
    assert companion.stdin is not None
    companion.stdin.close()
    processes.wait(companion, FINISH_SECONDS)
    processes.stop(companion, grace_seconds=0)
    processes.kill_descendants()
