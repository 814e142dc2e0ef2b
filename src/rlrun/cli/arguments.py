"""An argument parser that reports usage errors as findings, and what its shared flags stand for."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from rlrun.findings import RlrunError, did_you_mean, error

if TYPE_CHECKING:
    from rlrun.plan.types import Request
    from rlrun.store.folder import RunFolder
    from rlrun.store.select import Selection


class Options(argparse.Namespace):
    """A parsed command line. The planner is imported on use, since every Tab completion imports this module."""

    @property
    def stream(self) -> TextIO:
        """Where text for people goes: --json takes standard output."""
        return sys.stderr if self.json else sys.stdout

    def run_root(self) -> Path:
        from rlrun.plan.planner import run_root

        return run_root(self.root, self.config_dir)

    def selection(self) -> Selection:
        from rlrun.store.select import select_runs

        return select_runs(self.runs, self.run_root)

    def run_folders(self) -> list[RunFolder]:
        return self.selection().folders

    def request(self, **given: Any) -> Request:
        """Build a request from `given`, and from the flags that are named after its fields."""
        from rlrun.plan.types import Request

        flags = {field.name: getattr(self, field.name) for field in fields(Request) if field.name in self}
        return Request(config_dirs=self.config_dir, **flags | given)


class Parser(argparse.ArgumentParser):
    """A command's parser, with methods that add the flags which commands share."""

    def __init__(self, prog: str, description: str | None, *, add_help: bool = True) -> None:
        raw = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, formatter_class=raw, add_help=add_help, allow_abbrev=False)

    def add_switch(self, *flags: str, summary: str) -> None:
        self.add_argument(*flags, action="store_true", help=summary)

    def add_config_dir(self) -> None:
        summary = "a folder of your own config files, ahead of ./conf; may be repeated"
        self.add_argument("--config-dir", "-cd", action="append", default=[], metavar="DIR", help=summary)

    def add_composition(self) -> None:
        self.add_config_dir()
        self.add_switch("--from-env", summary="apply the variables of the script that a preset replaces")
        self.add_switch("--allow-left-behind", summary="change backend though some settings stay behind")

    def add_root(self) -> None:
        summary = "where the runs are; by default, the run.root of a bare `train`"
        self.add_argument("--root", metavar="DIR", help=summary)

    def add_runs(self, *, required: bool) -> None:
        summary = "a run's name, folder or the start of its id; or a sweep"
        self.add_argument("runs", nargs="+" if required else "*", metavar="RUN", help=summary)
        self.add_root()
        self.add_config_dir()

    def add_wait(self) -> None:
        either = self.add_mutually_exclusive_group()
        either.add_argument(
            "--wait", action="store_true", help="follow a cluster's runs to their end, as local ones are"
        )
        either.add_argument("--detach", action="store_true", help="leave local runs to train in the background")

    def add_allow_changed_code(self) -> None:
        self.add_switch("--allow-changed-code", summary="resume even if backend.checkout changed")

    def add_json(self) -> None:
        self.add_switch("--json", summary="put one JSON value on standard output")

    def add_html(self, summary: str) -> None:
        self.add_argument("--html", type=_page_file, metavar="FILE", help=summary)

    def parse(self, arguments: Sequence[str]) -> Options:
        """Parse flags and positional arguments, in any order."""
        options, unknown = self.parse_known_intermixed_args(arguments, Options())
        if unknown:
            flag = unknown[0].partition("=")[0]
            hint = did_you_mean(flag, self._option_string_actions) or f" See `{self.prog} --help`."
            raise RlrunError(error("usage", f"{self.prog} does not take {flag}.{hint}"))
        return options

    def error(self, message: str) -> NoReturn:
        raise RlrunError(error("usage", f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`."))


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not (text.isdecimal() and len(text) < 19 and int(text) >= least):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least}")
        return int(text)

    return whole_number


def _page_file(text: str) -> Path:
    # This also catches `--html grpo_grid`, and keeps a slip from overwriting a file of another kind.
    if not text.lower().endswith((".html", ".htm")):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .html, as in --html report.html")
    return Path(text)
