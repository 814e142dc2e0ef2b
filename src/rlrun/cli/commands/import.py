"""Turn a launch script for verl, SkyRL, slime or Megatron-RL into an experiment. The script is read, and never run.

rlrun import train.sh
rlrun import train.sh --env MODEL=/models/Qwen3-8B --name math -- trainer.total_epochs=2"""

from __future__ import annotations

import re
from collections.abc import Sequence

from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser
from rlrun.findings import RlrunError, error
from rlrun.probe import extras


class _Parser(Parser):
    """A parser that leaves what follows `--` to the script."""

    def parse(self, arguments: Sequence[str]) -> Options:
        end = arguments.index("--") if "--" in arguments else len(arguments)
        options = super().parse(arguments[:end])
        options.script_arguments = arguments[end + 1 :]
        return options


def parser() -> Parser:
    parser = _Parser("rlrun import", __doc__)
    parser.add_argument("script", metavar="SCRIPT", help="a bash script; its own arguments go after `--`")
    summary = "a variable that the script reads; may be repeated"
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help=summary)
    parser.add_argument("--name", help="the experiment's name; by default, the script's")
    parser.add_argument("--config-dir", "-cd", default="conf", metavar="DIR", help="write DIR/experiment/NAME.yaml")
    parser.add_switch("--force", summary="overwrite that file")
    summary = "the copy or fork of the framework that it was written for; by default, the repository around it"
    parser.add_argument("--checkout", metavar="DIR", help=summary)
    summary = "the release that it was written for, where there is no checkout"
    parser.add_argument("--backend-version", metavar="VERSION", help=summary)
    parser.add_argument("--line", type=int, metavar="N", help="of several trainers, the one that starts on this line")
    parser.add_json()
    return parser


def run(options: Options) -> int:
    if not all(re.match(r"[A-Za-z_]\w*=", setting, re.ASCII) for setting in options.env):
        raise RlrunError(error("usage", "--env takes NAME=VALUE, with no spaces around the `=`."))
    if missing := extras.IMPORT.check(use_network=False):
        raise RlrunError(missing)

    from rlrun.cli.views.importing import print_import
    from rlrun.importer.importing import Import, import_script

    request = Import(
        script=options.script,
        arguments=options.script_arguments,
        variables=dict(setting.split("=", 1) for setting in options.env),
        name=options.name,
        config_dir=options.config_dir,
        version=options.backend_version,
        checkout=options.checkout,
        line=options.line,
        overwrite=options.force,
    )
    imported = import_script(request)
    if options.json:
        output.print_json(imported.to_json())
    else:
        print_import(imported)
    return 0
