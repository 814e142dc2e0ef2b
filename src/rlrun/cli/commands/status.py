"""Show the state of runs, and why they failed. With no RUN, all under the run root."""

from __future__ import annotations

from rlrun.cli.arguments import Options, Parser
from rlrun.cli.views.status import print_status


def parser() -> Parser:
    parser = Parser("rlrun status", __doc__)
    parser.add_runs(required=False)
    parser.add_json()
    return parser


def run(options: Options) -> int:
    folders = options.run_folders()
    if folders or options.json:
        print_status(folders, as_json=options.json)
    else:
        print(f"No runs in {options.run_root()}.")
    return 0
