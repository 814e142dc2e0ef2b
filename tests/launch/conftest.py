import os
import signal
import subprocess

import psutil
import pytest

from tests.helpers import TRAIN, alive


@pytest.fixture
def background():
    """Starts `train` in a process group of its own, as a shell does, and ends what a failed test leaves."""
    started = []

    def start(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        started.append(psutil.Popen([*TRAIN, *arguments], start_new_session=True, preexec_fn=restore, **options))
        return started[-1]

    yield start
    for process in alive(started):
        os.killpg(process.pid, signal.SIGKILL)
