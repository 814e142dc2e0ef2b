"""What a command takes, as its own parser says."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from rlrun.cli.arguments import Parser
from rlrun.cli.completion.cache import cached


class Parameter(NamedTuple):
    name: str
    flags: list[str]
    """Empty for a positional argument."""
    takes_value: bool
    metavar: str
    choices: list[str]


class _ParserFoundError(Exception):
    pass


def parameters_of(command: str) -> list[Parameter]:
    return [Parameter(*saved) for saved in cached(f"command-{command}", [], lambda: (_parameters(command), []))]


def _parameters(command: str) -> list[Parameter]:
    return [
        Parameter(
            action.dest,
            list(action.option_strings),
            action.nargs != 0,
            str(action.metavar or ""),
            [str(choice) for choice in action.choices or ()],
        )
        for action in _parser(command)._actions
        if action.help != argparse.SUPPRESS
    ]


def _parser(command: str) -> Parser:
    """A command builds its parser as it runs, so it is run, and stopped as it starts to parse."""
    from unittest import mock

    def stop(parser: Parser, arguments: Sequence[str]) -> NoReturn:
        raise _ParserFoundError(parser)

    try:
        with mock.patch.object(Parser, "parse", stop):
            importlib.import_module(f"rlrun.cli.commands.{command}").run(["--help"])
    except _ParserFoundError as found:
        parser: Parser = found.args[0]
        return parser
    raise AssertionError(f"{command} does not use Parser.parse")
