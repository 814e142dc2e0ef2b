"""Stop runs, queued or running. Their checkpoints stay, and `rlrun resume` continues from them."""

from __future__ import annotations

import sys

from rlrun import launch
from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser
from rlrun.cli.views.status import print_status


def parser() -> Parser:
    parser = Parser("rlrun cancel", __doc__)
    parser.add_runs(required=True)
    parser.add_json()
    return parser


def run(options: Options) -> int:
    folders, named = options.selection()
    unstopped = launch.cancel(folders, with_their_sweep=set(folders) - named)
    print_status(folders, launch.states(folders), sys.stdout, as_json=options.json)
    for folder in unstopped:
        print(f"{folder.path.name} has been asked to stop, but has not yet.", file=sys.stderr)
    return output.FAILED if unstopped else 0
