"""Show the state of runs, and why they failed. With no RUN, all under the run root."""

from __future__ import annotations

from collections.abc import Sequence

from rlrun.cli.arguments import Parser
from rlrun.cli.selection import named_root, named_runs
from rlrun.cli.views.status import print_status


def parser() -> Parser:
    parser = Parser("rlrun status", __doc__)
    parser.add_runs(required=False)
    parser.add_json()
    return parser


def run(arguments: Sequence[str]) -> int:
    options = parser().parse(arguments)
    folders = named_runs(options)
    if folders or options.json:
        print_status(folders, as_json=options.json)
    else:
        print(f"No runs in {named_root(options)}.")
    return 0
