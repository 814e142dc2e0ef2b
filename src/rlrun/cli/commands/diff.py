"""Compare two runs by meaning. Each is a run folder, a run's id or name, or a set of overrides.

rlrun diff outputs/4881d6be235b 0865
rlrun diff 'model=qwen3_8b' 'model=qwen3_8b backend=slime'
rlrun diff model=qwen3_8b -- model=qwen3_8b backend=slime"""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Sequence

from rlrun.backends.base import Facts
from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser
from rlrun.config.overrides import format_value
from rlrun.findings import RlrunError, error
from rlrun.plan.diff import Comparison, Difference, Side, compare
from rlrun.plan.planner import plan_one
from rlrun.store.select import select_run

_SEPARATOR = "\0"


class _Parser(Parser):
    """A parser that keeps `--`, which argparse would swallow, as a separator among the words."""

    def parse(self, arguments: Sequence[str]) -> Options:
        return super().parse([_SEPARATOR if word == "--" else word for word in arguments])


def parser() -> Parser:
    parser = _Parser("rlrun diff", __doc__)
    parser.add_argument("words", nargs="*", metavar="RUN")
    parser.add_json()
    parser.add_root()
    parser.add_composition()
    return parser


def run(options: Options) -> int:
    first, second = (_side(words, options) for words in _two_sides(options.words))
    comparison = compare(first, second)
    if options.json:
        sides = [(first, comparison.only_first), (second, comparison.only_second)]
        runs = [
            {"id": side.id, "name": side.name, "findings": [one.to_json() for one in found]} for side, found in sides
        ]
        output.print_json({"runs": runs, "differences": [difference._asdict() for difference in comparison.values]})
    else:
        _print(first, second, comparison)
    return 0


def _two_sides(words: list[str]) -> list[list[str]]:
    if words.count(_SEPARATOR) == 1:
        return [words[: words.index(_SEPARATOR)], words[words.index(_SEPARATOR) + 1 :]]
    if len(words) != 2 or _SEPARATOR in words:
        raise RlrunError(error("usage", "Give two runs, or two sets of overrides with `--` between them."))
    try:
        return [[word] if os.path.exists(word) else shlex.split(word) for word in words]
    except ValueError as problem:
        message = f"{problem}. Put `--` between the two sets instead of quoting them."
        raise RlrunError(error("usage", message)) from problem


def _side(words: list[str], options: Options) -> Side:
    if len(words) == 1 and (os.path.exists(words[0]) or ("=" not in words[0] and not words[0].startswith("~"))):
        folder = select_run(words[0], options.run_root)
        record = folder.read()
        return Side(record.id, record.name, folder.path, record.run, Facts(record.steps, None, record.digests))
    job = plan_one(options.request(overrides=words, allow_left_behind=True)).job
    return Side(job.id, job.name, job.directory, job.run, job.facts)


def _print(first: Side, second: Side, comparison: Comparison) -> None:
    sides = {"A": first, "B": second}
    rows = [[label, side.id, side.name, side.run.backend.name] for label, side in sides.items()]
    output.print_table(rows, sys.stdout)
    maths = [difference for difference in comparison.values if difference.in_maths]
    if not (maths or comparison.only_first or comparison.only_second):
        print("\nNothing differs in the maths.")
    _print_values("Settings that can change the result", maths)
    for label, findings in zip(sides, (comparison.only_first, comparison.only_second), strict=True):
        if findings:
            print(f"\nOnly on {label}:")
            output.print_findings(findings, sys.stdout)
    others = [difference for difference in comparison.values if not difference.in_maths]
    # Between frameworks every native key differs, which says nothing.
    if first.run.backend.name != second.run.backend.name:
        others = [one for one in others if not one.key.startswith(("native.", "backend.variables."))]
    _print_values("Other settings", others)


def _print_values(title: str, differences: Sequence[Difference]) -> None:
    if differences:
        print(f"\n{title}:")
        rows = [[one.key, format_value(one.first), format_value(one.second)] for one in differences]
        output.print_table([["", "A", "B"], *rows], sys.stdout, indent="  ")
