"""Compose an experiment from config groups and overrides, check it, and run it."""

from __future__ import annotations

import sys
import textwrap

from omegaconf import OmegaConf

from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser
from rlrun.cli.views.plan import print_findings, print_plan
from rlrun.config.catalog import GROUPS, Catalog
from rlrun.findings import RlrunError, by_severity, error
from rlrun.plan.planner import make_plan, open_catalog

EXAMPLES = """\
examples:
  train                                    a small model learns a small task, in about two minutes
  train model=tiny env=copy                the same in seconds, with no download
  train -m algorithm.kl_beta=0,0.01        a sweep
  train sweep=grpo_grid                    a named sweep; the same command again trains only what is left
  train sweep=grpo_grid sweep.halving=2    after each round, only the better half of the settings goes on
  train --from RUN/run.json run.seed=1     a colleague's experiment, on this site, with another seed
  train model=nemotron5_56b env=dapo hardware=2x8h100 --dry-run

exit status: 0 done or submitted; 1 a run failed; 2 refused, with nothing launched; 130 interrupted"""


def parser() -> Parser:
    parser = Parser("train", __doc__, add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="GROUP=OPTION, KEY=VALUE or ~KEY")
    parser.add_switch("-m", "--multirun", summary="sweep over overrides with several values")
    parser.add_switch("--dry-run", summary="print the plan and launch nothing")
    parser.add_switch("--deep", summary="first check each run with its framework's own parser")
    parser.add_switch("--notes", summary="show the routine notes too, such as where the backend's maths differs")
    parser.add_json()
    parser.add_switch("--strict", summary="refuse on warnings too")
    parser.add_wait()
    parser.add_switch("--fresh", summary="start over, and keep the old folder as ID.oldN")
    parser.add_allow_changed_code()
    parser.add_switch("--yes", "-y", summary="go over the site's limit on GPU-hours")
    summary = "that run's experiment, with this site's paths and installs"
    parser.add_argument("--from", dest="from_run", metavar="RUN_JSON", help=summary)
    parser.add_composition()
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the composed config and launch nothing")
    parser.add_switch("--resolve", summary="with --cfg, resolve interpolations")
    parser.add_switch("-h", "--help", summary="show this help")
    return parser


def run(options: Options) -> int:
    if options.help:
        print(f"{parser().format_help()}\n{_groups(open_catalog(options.config_dir))}\n\n{EXAMPLES}")
        return 0
    if options.cfg:
        return _print_config(options)
    if options.resolve:
        raise RlrunError(error("usage", "--resolve goes with --cfg job."))

    plan = make_plan(options.request(), use_network=not options.dry_run)
    refused = plan.is_refused(launching=not options.dry_run, strict=options.strict)
    if not (refused or options.dry_run):
        from rlrun.cli.launching import launch_plan  # A dry run has no use for the views of a launch.

        return launch_plan(plan, options)
    if options.json:
        output.print_json(plan.to_lazy_json())
    elif options.dry_run and plan.runs:
        print_plan(plan, sys.stdout, with_command=True, with_all_notes=options.notes)
    else:
        print_findings([finding for finding in plan.all_findings() if finding.level != "note"], sys.stderr)
        if plan.runs:
            print("\nNothing was launched. --dry-run shows the whole plan.", file=sys.stderr)
    return output.REFUSED if refused else 0


def _print_config(options: Options) -> int:
    plan = make_plan(options.request())
    # A config that could not be launched is still worth seeing, unless it has a key or value that cannot be.
    invalid = [finding for finding in plan.all_findings() if finding.code in ("unknown-key", "bad-value")]
    if problems := [*invalid, *(finding for finding in plan.findings if finding.level == "error")]:
        raise RlrunError(*by_severity(problems))
    points = [run.composed for run in plan.runs]
    configs = [point.run.model_dump() if options.resolve else point.unresolved() for point in points]
    if options.json:
        output.print_json(configs if options.multirun or plan.sweep else configs[0])
    else:
        print("---\n".join(map(OmegaConf.to_yaml, configs)), end="")
    return 0


def _groups(catalog: Catalog) -> str:
    lines = ["config groups (`rlrun list` describes them, and `train --cfg job` shows every key):"]
    for group in GROUPS:
        options = ", ".join(catalog.options(group))
        lines.append(
            textwrap.fill(options, output.width(), initial_indent=f"  {group + '=':13}", subsequent_indent=" " * 15)
        )
    return "\n".join(lines)
