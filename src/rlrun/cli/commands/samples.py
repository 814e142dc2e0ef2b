"""Show what a run's model wrote, and how it was scored. With only RUN, the first groups of its newest step.

rlrun samples 4881 --step 20
rlrun samples 4881 --worst 10
rlrun samples 4881 --eval --group 3     one held-out prompt, from the first step to the last
rlrun samples 4881 --eval --per prompt  each prompt's pass rate
rlrun samples 4881 --html samples.html"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence

from rlrun import health
from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser, at_least
from rlrun.cli.views import samples as view
from rlrun.findings import RlrunError, count, error
from rlrun.report import export, sample_page
from rlrun.report.samples import FIELDS, Filter, Log, Sample, extremes, groups_of, per_prompt
from rlrun.runtime import sample_log
from rlrun.runtime.sample_log import EVAL, TRAIN
from rlrun.store.folder import RunFolder
from rlrun.store.select import select_run

GROUPS_SHOWN = 3
_NAMES = {TRAIN: "training", EVAL: "held-out"}


def parser() -> Parser:
    parser = Parser("rlrun samples", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run's name, folder or the start of its id")
    parser.add_root()
    parser.add_config_dir()
    parser.add_argument("--step", type=at_least(0), metavar="N", help="only this step")
    parser.add_switch("--eval", summary="the held-out samples, and not those of training")
    parser.add_argument("--group", type=at_least(0), metavar="N", help="only this group of each step")
    parser.add_argument("--best", type=at_least(1), metavar="N", help="only the N highest scores")
    parser.add_argument("--worst", type=at_least(1), metavar="N", help="only the N lowest scores")
    parser.add_switch("--failed", summary="only those on which the reward failed")
    parser.add_argument("--grep", default="", metavar="TEXT", help="only those that hold this text, in any case")
    parser.add_argument("--per", choices=["prompt"], help="a row for each prompt, with its pass rate")
    parser.add_switch("--full", summary="do not shorten long texts in the terminal")
    parser.add_json()
    parser.add_switch("--csv", summary="put a table on standard output")
    parser.add_html("write a page to search and compare them in")
    return parser


def run(options: Options) -> int:
    for flags in (("best", "worst", "per"), ("json", "csv", "html"), ("per", "html")):
        if len(given := [f"--{flag}" for flag in flags if getattr(options, flag)]) > 1:
            parser().error(f"give only one of {' and '.join(given)}")
    folder = select_run(options.run, options.run_root)
    log = Log(folder.path)
    split = EVAL if options.eval or not log.steps[TRAIN] else TRAIN
    steps = _steps(folder, log, split, options)
    if options.html:
        _write_page(folder, log, split, options)
    elif options.per:
        _print_prompts(log, split, steps, options)
    elif options.json:
        output.print_json_stream("samples", _selected(log, split, steps, options), lambda: log.findings)
    elif options.csv:
        columns = [*FIELDS, *(["turns", "messages"] if folder.read().run.env.agents else [])]
        rows = (_as_cells(sample, columns) for sample in _selected(log, split, steps, options))
        export.write_csv(rows, sys.stdout, columns)
    else:
        _print_groups(log, split, steps, options)
    if not options.json:
        output.print_findings(log.findings, sys.stderr)
    return 0


def _steps(folder: RunFolder, log: Log, split: str, options: Options) -> Sequence[int]:
    steps = log.steps[split]
    if not steps:
        which = "held-out samples" if options.eval else "samples"
        raise RlrunError(error("no-samples", f"{options.run} has no {which}: {_why_none(folder, log)}."))
    if options.step is None:
        return steps
    if options.step not in steps:
        nearest = min(steps, key=lambda step: abs(step - options.step))
        hint = " --eval has that step's held-out ones." if options.step in log.steps[EVAL] else ""
        message = (
            f"{options.run} has no {_NAMES[split]} samples of step {options.step}. It has those of "
            f"{count(len(steps), 'step')}, from {steps[0]} to {steps[-1]}; the nearest is --step {nearest}.{hint}"
        )
        raise RlrunError(error("unknown-step", message))
    return [options.step]


def _why_none(folder: RunFolder, log: Log) -> str:
    if folder.read().run.run.save_samples == 0:
        return "it has run.save_samples=0"
    if not (folder.path / sample_log.SPEC_FILE).exists():
        return "rlrun cannot see those of its trainer, or it was frozen by an rlrun that kept none"
    if log.steps[TRAIN]:
        return "no evaluation has been logged. run.eval_every sets their interval"
    return "it has not finished a step, or `rlrun clean --samples` has removed them"


def _selected(log: Log, split: str, steps: Sequence[int], options: Options) -> Iterable[Sample]:
    samples = log.read(split, steps, Filter(options.group, options.failed, options.grep))
    if number := options.best or options.worst:
        return extremes(samples, number, best=bool(options.best))
    return samples


def _as_cells(sample: Sample, columns: Sequence[str]) -> Sample:
    cells = {name: sample.get(name) for name in columns}
    return {name: view.as_text(cell) if isinstance(cell, list | dict) else cell for name, cell in cells.items()}


def _print_groups(log: Log, split: str, steps: Sequence[int], options: Options) -> None:
    chosen = options.step, options.group, options.best, options.worst, options.failed or None, options.grep or None
    is_glance = all(choice is None for choice in chosen)
    groups: Iterator[Sequence[Sample]] = groups_of(_selected(log, split, steps[-1:] if is_glance else steps, options))
    shown = 0
    for shown, group in enumerate(itertools.islice(groups, GROUPS_SHOWN if is_glance else None), 1):
        print(end="\n" if shown > 1 else "")
        view.print_group(group, sys.stdout, full=options.full)
    if not shown:
        other = " --eval looks among the held-out ones." if split == TRAIN and log.steps[EVAL] else ""
        print(f"No {_NAMES[split]} sample matches.{other}")
    elif is_glance and (more := sum(1 for _ in groups)):
        print(f"\nAnd {count(more, 'more group')}; --step {steps[-1]} shows all.")


def _print_prompts(log: Log, split: str, steps: Sequence[int], options: Options) -> None:
    # Every evaluation has the same prompts, and a mean over all of them would describe no model.
    steps = steps[-1:] if split == EVAL else steps
    prompts = per_prompt(_selected(log, split, steps, options))
    if options.json:
        output.print_json_stream("prompts", prompts, lambda: log.findings)
    elif options.csv:
        export.write_csv((row | {"answer": view.as_text(row["answer"])} for row in prompts), sys.stdout)
    else:
        view.print_prompts(prompts, steps, sys.stdout, full=options.full)


def _write_page(folder: RunFolder, log: Log, split: str, options: Options) -> None:
    groups, notes = {}, []
    for shown in dict.fromkeys([split, EVAL]):
        logged = [step for step in log.steps[shown] if options.step in (None, step)]
        is_search = options.best or options.worst or options.failed or options.grep
        steps = logged if is_search else sample_page.spread(logged)
        if not steps:
            continue
        samples = _selected(log, shown, steps, options)
        groups[shown], left_out = sample_page.groups_within_room(samples, None if is_search else len(steps))
        if len(steps) < len(logged):
            notes.append(f"This page has {len(steps)} of the {len(logged):,} steps with {_NAMES[shown]} samples.")
        if left_out:
            notes.append(f"To stay small, it leaves out {count(left_out, f'{_NAMES[shown]} group')}.")
    if notes:
        notes.append("--step, --group and --grep make a page of others.")
    record = folder.read()
    remarks = health.remarks(record.run, folder.rows(), folder.path, folder.path.name)
    output.write_page(options.html, sample_page.render(record.name, groups, notes, remarks))
    print(f"The page is in {output.short_path(options.html.absolute())}.")
