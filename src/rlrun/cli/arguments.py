"""An argument parser that reports usage errors as findings."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import NoReturn

from rlrun.findings import RlrunError, did_you_mean, error


class Parser(argparse.ArgumentParser):
    """A command's parser, with methods that add the flags which commands share."""

    def __init__(self, prog: str, description: str | None, *, add_help: bool = True) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            prog, description=description, formatter_class=formatter, add_help=add_help, allow_abbrev=False
        )

    def add_config_dir(self) -> None:
        summary = "a folder of your own config files, ahead of ./conf; may be repeated"
        self.add_argument("--config-dir", "-cd", action="append", default=[], metavar="DIR", help=summary)

    def add_composition(self) -> None:
        self.add_config_dir()
        self.add_argument(
            "--from-env", action="store_true", help="apply the variables of the script that a preset replaces"
        )
        self.add_argument(
            "--allow-left-behind", action="store_true", help="change backend though some settings stay behind"
        )

    def add_root(self) -> None:
        self.add_argument(
            "--root", metavar="DIR", help="where the runs are; by default, the run.root of a bare `train`"
        )

    def add_runs(self, *, required: bool) -> None:
        summary = "a run's name, folder or the start of its id; or a sweep"
        self.add_argument("runs", nargs="+" if required else "*", metavar="RUN", help=summary)
        self.add_root()
        self.add_config_dir()

    def add_wait(self) -> None:
        self.add_argument("--wait", action="store_true", help="follow the runs to their end, as local runs always are")

    def add_allow_changed_code(self) -> None:
        self.add_argument("--allow-changed-code", action="store_true", help="resume even if backend.checkout changed")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="put one JSON value on standard output")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parse flags and positional arguments, in any order."""
        options, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            flag = unknown[0].partition("=")[0]
            hint = did_you_mean(flag, self._option_string_actions) or f" See `{self.prog} --help`."
            raise RlrunError(error("usage", f"{self.prog} does not take {flag}.{hint}"))
        return options

    def error(self, message: str) -> NoReturn:
        raise RlrunError(error("usage", f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`."))
