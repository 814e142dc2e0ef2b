"""Show the config groups and their options, your own included."""

from __future__ import annotations

import sys

from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser
from rlrun.config.catalog import GROUPS
from rlrun.findings import RlrunError, did_you_mean, error
from rlrun.plan.planner import open_catalog


def parser() -> Parser:
    parser = Parser("rlrun list", __doc__)
    parser.add_argument("group", nargs="?", metavar="GROUP", help="show only this group")
    parser.add_switch("--json", summary="print {group: [option, ...]}")
    parser.add_config_dir()
    return parser


def run(options: Options) -> int:
    catalog = open_catalog(options.config_dir)
    if options.group and not catalog.is_group(options.group):
        hint = did_you_mean(options.group, GROUPS) or f" The groups are {', '.join(GROUPS)}."
        raise RlrunError(error("usage", f"{options.group} is not a group.{hint}"))
    listed = {group: catalog.options(group) for group in ([options.group] if options.group else GROUPS)}
    if options.json:
        output.print_json(listed)
    else:
        rows = [(f"{group}={name}", catalog.summary(group, name)) for group in listed for name in listed[group]]
        output.print_table(rows, sys.stdout)
    return 0
