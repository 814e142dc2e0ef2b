"""Compare runs: which setting did best, and whether that is more than luck. With no RUN, all under the run root.

rlrun report grpo_grid
rlrun report grpo_grid --html report.html
rlrun report group_size --by samples
rlrun report 4881 0865 --metric kl --minimize --csv"""

from __future__ import annotations

import argparse
import sys

from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser
from rlrun.cli.views.report import print_caveats, print_report
from rlrun.findings import RlrunError
from rlrun.probe.extras import PLOTS
from rlrun.report import analyse, export, load
from rlrun.report.measure import UNITS, Step


def parser() -> Parser:
    parser = Parser("rlrun report", __doc__)
    parser.add_runs(required=False)
    parser.add_argument("--metric", help="what to rank by; by default eval_reward, or else reward")
    parser.add_switch("--minimize", summary="lower is better")
    parser.add_argument("--step", type=_step, help="where to compare: a step, or `end` for each finished run's last")
    parser.add_argument("--by", choices=UNITS, help="compare at equal cost, in place of equal steps")
    parser.add_argument(
        "--at", type=float, metavar="COST", help="with --by; by default, what all finished runs reached"
    )
    parser.add_argument("--window", type=int, default=1, metavar="N", help="average over the N steps up to there")
    parser.add_html("also write a page with plots")
    parser.add_switch("--csv", summary="put a table on standard output")
    parser.add_argument("--per", choices=export.TABLES, help="what a row of the CSV is; by default, a run")
    parser.add_json()
    return parser


def run(options: Options) -> int:
    if options.csv and options.json:
        parser().error("--csv and --json both take standard output, so give only one")
    if options.per and not options.csv:
        parser().error("--per chooses the rows of the CSV, so add --csv")
    if options.by and options.step is not None:
        parser().error("--by compares at a cost, and not at a --step; give that cost with --at")
    if options.at is not None and not options.by:
        parser().error("--at is a cost, so add --by samples or --by gpu_hours")
    missing = PLOTS.check(use_network=False) if options.html else None
    if missing:
        raise RlrunError(missing)
    results = load(options.runs, options.run_root)
    flags = {name: getattr(options, name) for name in ("metric", "step", "window", "minimize", "by")}
    report = analyse(results, **flags, cost=options.at)
    if options.html:
        from rlrun.report.page import render  # Only this needs the extra.

        output.write_page(options.html, render(report, " ".join(options.runs) or "All runs"))
    if options.json:
        output.print_json(export.to_json(report))
    elif options.csv:
        export.write_csv(export.TABLES[options.per or "run"](report), sys.stdout)
        print_caveats(report, sys.stderr)
    else:
        print_report(report, sys.stdout)
        if options.html:
            print(f"\nThe page is in {output.short_path(options.html.absolute())}.")
    return 0


def _step(text: str) -> Step:
    if text != "end" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor `end`")
    return "end" if text == "end" else int(text)
