"""A command's flags and positional arguments, read from its parser."""

from __future__ import annotations

import argparse
import importlib
from typing import NamedTuple

from rlrun.cli.completion.cache import cached


class Parameter(NamedTuple):
    """A flag or a positional argument, in a form that can be cached as JSON."""

    name: str
    flags: list[str]
    """Empty for a positional argument."""
    takes_value: bool
    metavar: str
    choices: list[str]


def parameters_of(command: str) -> list[Parameter]:
    return [Parameter(*saved) for saved in cached(f"command-{command}", [], lambda: (_parameters(command), []))]


def _parameters(command: str) -> list[Parameter]:
    parser = importlib.import_module(f"rlrun.cli.commands.{command}").parser()
    return [
        Parameter(
            action.dest,
            list(action.option_strings),
            action.nargs != 0,
            str(action.metavar or ""),
            [str(choice) for choice in action.choices or ()],
        )
        for action in parser._actions
        if action.help != argparse.SUPPRESS
    ]
