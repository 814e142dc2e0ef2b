"""Print the output of runs' latest attempts. With several runs, each line starts with its run's id."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable

from rlrun import launch
from rlrun.cli.arguments import Options, Parser
from rlrun.store.folder import LogReader

POLL_SECONDS = 0.25
SECONDS_BETWEEN_QUERIES = 20.0


def parser() -> Parser:
    parser = Parser("rlrun logs", __doc__)
    parser.add_runs(required=True)
    parser.add_switch("-f", "--follow", summary="keep printing, across restarts, until they end")
    parser.add_argument("-n", "--lines", type=int, metavar="N", help="only the last N lines so far")
    parser.add_switch("--all", summary="from the first attempt on")
    return parser


def run(options: Options) -> int:
    if (options.lines or 0) < 0:
        parser().error(f"--lines is {options.lines}, but must be at least 0")
    readers = {folder: LogReader(folder, every_attempt=options.all) for folder in options.run_folders()}
    prefixes = {folder: f"{folder.path.name}  ".encode() if len(readers) > 1 else b"" for folder in readers}
    for folder, reader in readers.items():
        if not reader.path.exists():
            print(f"{folder.path.name} has no output yet.", file=sys.stderr)
        if options.lines is None:
            _print(reader.new_lines(is_final=not options.follow), prefixes[folder])
        else:
            _print(reader.last_lines(options.lines, is_final=not options.follow), prefixes[folder])
    next_query = 0.0
    while options.follow and readers:
        folders = list(readers)
        if time.monotonic() >= next_query:
            next_query = time.monotonic() + SECONDS_BETWEEN_QUERIES
            states = launch.states(folders)
        else:
            states = [folder.state() for folder in folders]
        for folder, state in zip(folders, states, strict=True):
            _print(readers[folder].new_lines(is_final=not state.is_live), prefixes[folder])
            if not state.is_live:
                del readers[folder]
                reason = f": {state.reason}" if state.reason else ""
                print(f"{folder.path.name} {state.state}{reason}.", file=sys.stderr)
        time.sleep(POLL_SECONDS)
    return 0


def _print(lines: Iterable[bytes], prefix: bytes) -> None:
    sys.stdout.buffer.writelines(prefix + line + b"\n" for line in lines)
    sys.stdout.buffer.flush()
