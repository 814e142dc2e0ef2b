"""A report in the terminal."""

from __future__ import annotations

from dataclasses import replace
from typing import TextIO

from rlrun.cli import output
from rlrun.findings import count
from rlrun.report import Report, wording
from rlrun.report.wording import Wording

VARIANTS_SHOWN = 40


def print_report(report: Report, stream: TextIO) -> None:
    words = Wording(report)
    _say(words.summary(), stream)
    _say(words.method(), stream)
    print(file=stream)
    _print_ranking(report, words, stream)
    print(file=stream)
    _say(". ".join(words.verdict()), stream)
    for sentence, commands in words.next_steps():
        _say(sentence, stream)
        for command in commands:
            print(f"  {output.printable(command)}", file=stream)
    if report.effects:
        print(file=stream)
        _print_effects(report, words, stream)
    if report.caveats:
        print(file=stream)
        print_caveats(report, stream)


def print_caveats(report: Report, stream: TextIO) -> None:
    findings = (caveat.finding for caveat in report.caveats)
    output.print_findings((replace(one, message=output.printable(one.message)) for one in findings), stream)


def _print_ranking(report: Report, words: Wording, stream: TextIO) -> None:
    rows = [["#", *words.headings.values(), report.measure.metric, "seeds", "by seed", *words.costs, ""]]
    for rank, variant in enumerate(report.variants[:VARIANTS_SHOWN], 1):
        values = map(wording.label, variant.values.values())
        scores = words.score(variant), wording.seeds(variant), words.by_seed(variant)
        costs = (column[rank - 1] for column in words.costs.values())
        rows.append([str(rank), *values, *scores, *costs, wording.standing(variant)])
    output.print_table(rows, stream, indent="  ")
    if hidden := len(report.variants[VARIANTS_SHOWN:]):
        print(f"  and {count(hidden, 'more setting')}; `--csv --per setting` and --html have all.", file=stream)


def _print_effects(report: Report, words: Wording, stream: TextIO) -> None:
    _say(words.effects_method(), stream)
    rows = [
        [
            words.axis(effect.axis),
            f"{wording.level(effect.axis.levels[0])} -> {wording.level(effect.level)}",
            words.estimate(effect.change, "+"),
            wording.significance(effect),
            count(effect.pairs, "pair"),
        ]
        for effect in report.effects
    ]
    output.print_table(rows, stream, indent="  ")


def _say(text: str, stream: TextIO) -> None:
    print(output.wrapped(output.printable(text), stream), file=stream)
