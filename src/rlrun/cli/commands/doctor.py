"""Check this machine and the site file, and read each installed framework's own keys for later plans."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from rlrun import doctor
from rlrun.cli import output
from rlrun.cli.arguments import Parser
from rlrun.findings import count


def run(arguments: Sequence[str]) -> int:
    parser = Parser("rlrun doctor", __doc__)
    parser.add_argument("backends", nargs="*", metavar="BACKEND", help="check only these backends' installs")
    parser.add_config_dir()
    parser.add_json()
    options = parser.parse(arguments)
    checks = []
    for check in doctor.examine(options.config_dir, options.backends):
        checks.append(check)
        if not options.json:
            print(output.printable(f"{check.subject:12}  {check.summary}"))
            output.print_findings(check.findings, sys.stdout, indent="  ")
            sys.stdout.flush()
    problems = sum(not check.is_ok for check in checks)
    if options.json:
        findings = [finding.to_json() for check in checks for finding in check.findings]
        output.print_json({"checks": [check.to_json() for check in checks], "findings": findings})
    else:
        print(f"\n{count(problems, 'check')} failed." if problems else "\nNothing is amiss.")
    return output.FAILED if problems else 0
