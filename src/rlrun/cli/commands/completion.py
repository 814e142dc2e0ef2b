"""Print the Tab completion script for `train` and `rlrun`.

Put `eval "$(rlrun completion bash)"` in ~/.bashrc, or the same with zsh in ~/.zshrc."""

from __future__ import annotations

import argparse
import os
import sys

from rlrun.cli.arguments import Options, Parser
from rlrun.cli.completion import shells


def parser() -> Parser:
    parser = Parser("rlrun completion", __doc__)
    parser.add_argument("shell", choices=list(shells.ANSWERS), help="the shell that will read the script")
    parser.add_switch("--answer", summary=argparse.SUPPRESS)
    return parser


def run(options: Options) -> int:
    if options.answer:
        # On standard input, since other users can read a process's arguments.
        line, _, replaced = os.fsdecode(sys.stdin.buffer.read()).partition("\0")
        for reply in shells.ANSWERS[options.shell](line, replaced):
            print(reply)
    else:
        print(shells.script(options.shell), end="")
    return 0
