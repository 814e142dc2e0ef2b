"""Show the state of runs, how they are learning, and why they failed. With no RUN, all under the run root."""

from __future__ import annotations

import io
import sys
import time

from rlrun import launch
from rlrun.cli.arguments import Options, Parser
from rlrun.cli.views.status import print_status

SECONDS_BETWEEN_UPDATES = 2.0
SECONDS_BETWEEN_QUERIES = 20.0
_CLEAR_SCREEN = "\033[H\033[2J"


def parser() -> Parser:
    parser = Parser("rlrun status", __doc__)
    parser.add_runs(required=False)
    parser.add_switch("--watch", summary="keep it up to date, until no run is queued or running")
    parser.add_json()
    return parser


def run(options: Options) -> int:
    if options.watch and options.json:
        parser().error("--json prints one value, so it does not go with --watch")
    folders = options.run_folders()
    if not (folders or options.json):
        print(f"No runs in {options.run_root()}.")
    elif options.watch:
        _watch(options)
    else:
        print_status(folders, launch.states(folders), sys.stdout, as_json=options.json)
    return 0


def _watch(options: Options) -> None:
    next_query, shown, recorded, folders = 0.0, "", None, options.run_folders()
    while True:
        # A scheduler is asked seldom, but at once if a folder's own state has changed.
        if time.monotonic() >= next_query or recorded != [folder.state().state for folder in folders]:
            next_query, folders = time.monotonic() + SECONDS_BETWEEN_QUERIES, options.run_folders()
            recorded = [folder.state().state for folder in folders]
            states = launch.states(folders)
        screen = _Screen()
        print_status(folders, states, screen, as_json=False, problems=screen)
        if screen.getvalue() != shown:
            print(
                _CLEAR_SCREEN if screen.isatty() else "\n" * bool(shown), screen.getvalue(), sep="", end="", flush=True
            )
            shown = screen.getvalue()
        if not any(state.is_live or state.is_waiting for state in states):
            return
        time.sleep(SECONDS_BETWEEN_UPDATES)


class _Screen(io.StringIO):
    """Text for standard output, which is written at once so that it does not flicker."""

    def isatty(self) -> bool:
        return sys.stdout.isatty()
