"""Show each value of a run, the file or override that it came from, and the native arguments that it became.

A word without `=` keeps only the keys that start with it:
  rlrun explain model=qwen3_8b backend=skyrl algorithm optim.lr"""

from __future__ import annotations

import shlex
import sys

from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser
from rlrun.config.catalog import presets_root
from rlrun.config.keys import suggest_key
from rlrun.config.overrides import format_value
from rlrun.findings import RlrunError, did_you_mean, error
from rlrun.plan.explain import Explanation, explain
from rlrun.plan.planner import plan_one

VALUE_WIDTH = 32


def parser() -> Parser:
    parser = Parser("rlrun explain", __doc__)
    parser.add_argument("words", nargs="*", metavar="OVERRIDE")
    parser.add_json()
    parser.add_composition()
    return parser


def run(options: Options) -> int:
    overrides = [word for word in options.words if "=" in word or word.startswith("~")]
    wanted = tuple(word for word in options.words if word not in overrides)
    planned = plan_one(options.request(overrides=overrides))
    every = {row.key: row for row in explain(planned)}
    rows = [row for row in every.values() if row.key.startswith(wanted or "")]
    for word in wanted:
        if not any(row.key.startswith(word) for row in rows):
            raise RlrunError(
                error(
                    "unknown-key", f"No key starts with {word}.{did_you_mean(word, every) or suggest_key(word)}", word
                )
            )
    if options.json:
        findings = [finding.to_json() for finding in planned.findings]
        output.print_json({"id": planned.job.id, "values": [row._asdict() for row in rows], "findings": findings})
    else:
        output.print_table([["key", "value", "set", "becomes"], *map(_cells, rows)], sys.stdout)
        output.print_findings([finding for finding in planned.findings if finding.level == "error"], sys.stderr)
    return 0


def _cells(row: Explanation) -> list[str]:
    value, becomes = format_value(row.value), "  ".join(shlex.join(words) for words in row.arguments)
    source = row.source.replace(f"{presets_root()}/conf/", "preset ").replace(f"{presets_root()}/", "preset ")
    # Every trainer lacks something; it is worth saying only where the value would have been used.
    remark = f"({row.support})" if row.support and not row.support.startswith("unsupported") else ""
    shown = value if len(value) <= VALUE_WIDTH else f"{value[:12]}...{value[15 - VALUE_WIDTH :]}"
    return [row.key, shown, source, "  ".join(filter(None, [becomes, remark]))]
