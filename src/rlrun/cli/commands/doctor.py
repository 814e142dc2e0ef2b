"""Check this machine and the site file, and read each installed framework's own keys for later plans."""

from __future__ import annotations

import sys

from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser
from rlrun.doctor.checkup import examine
from rlrun.findings import count


def parser() -> Parser:
    parser = Parser("rlrun doctor", __doc__)
    parser.add_argument("backends", nargs="*", metavar="BACKEND", help="check only these backends' installs")
    parser.add_config_dir()
    parser.add_json()
    return parser


def run(options: Options) -> int:
    checks = []
    for check in examine(options.config_dir, options.backends):
        checks.append(check)
        if not options.json:
            print(output.printable(f"{check.subject:12}  {check.summary}"))
            output.print_findings(check.findings, sys.stdout, indent="  ")
            sys.stdout.flush()
    problems = sum(not check.is_ok for check in checks)
    findings = [finding for check in checks for finding in check.findings]
    warnings = sum(finding.level == "warning" for finding in findings)
    if options.json:
        as_json = [finding.to_json() for finding in findings]
        output.print_json({"checks": [check.to_json() for check in checks], "findings": as_json})
    elif problems:
        print(f"\n{count(problems, 'check')} failed.")
    else:
        print(f"\nNo check failed, but see the {count(warnings, 'warning')}." if warnings else "\nNothing is amiss.")
    return output.FAILED if problems else 0
