"""List what runs take on disk, and delete their older checkpoints once you agree. With no RUN, all under the run root.

Each run's newest whole checkpoint stays, and so do its config, logs, metrics and samples. Live runs are spared. So is a
parent, unless you name it: it then keeps the checkpoints that were branched from."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TextIO

from rich.filesize import decimal

from rlrun import launch
from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser
from rlrun.findings import Finding, RlrunError, count, error, warning
from rlrun.runtime import sample_log
from rlrun.store.cleaning import Policy, Survey, branches_under, clean, survey
from rlrun.store.layout import shown_id

_STEPS_SHOWN = 5


def parser() -> Parser:
    parser = Parser("rlrun clean", __doc__)
    parser.add_runs(required=False)
    parser.add_argument("--keep", type=int, default=1, metavar="N", help="keep each run's newest N checkpoints")
    summary = "and those at multiples of N, or none for 0; default: run.keep_every"
    parser.add_argument("--keep-every", type=int, metavar="N", help=summary)
    parser.add_switch("--keep-results", summary="and the best one, and each finished length's")
    parser.add_switch("--samples", summary="delete the sample log too")
    parser.add_switch("--dry-run", summary="list, and delete nothing")
    parser.add_switch("--yes", "-y", summary="delete without asking")
    parser.add_json()
    return parser


def run(options: Options) -> int:
    if options.keep < 1:
        parser().error(f"--keep is {options.keep}, but must be at least 1: the newest whole checkpoint always stays")
    if (options.keep_every or 0) < 0:
        parser().error(f"--keep-every is {options.keep_every}, but must be at least 0")
    stream = options.stream
    surveys, findings = _survey(options)
    _print(surveys, stream)
    output.print_findings(findings, sys.stderr)
    wanted, cleaned, failures = [one for one in surveys if one.removed], list[Survey](), list[Finding]()
    status, answer = 0, None
    if wanted and not options.dry_run:
        answer = "y" if options.yes else _ask(wanted, stream)
    if not wanted:
        print("Nothing to delete." if surveys or findings else f"No runs in {options.run_root()}.", file=stream)
    elif options.dry_run:
        print(f"Cleaning would free {_freed(wanted)}.", file=stream)
    elif answer in ("y", "yes"):
        for one in wanted:
            try:
                clean(one)
                cleaned.append(one)
            except RlrunError as problem:
                failures += problem.findings
        print(f"Freed {_freed(cleaned)}.", file=stream)
        status = output.FAILED if failures else 0
    elif answer is None:
        failures = [error("not-cleaned", "There was no answer, so nothing was deleted. Add --yes to confirm.")]
        status = output.REFUSED
    else:
        print("Nothing was deleted.", file=stream)
    output.print_findings(failures, sys.stderr)
    if options.json:
        done = {one.folder for one in cleaned}
        runs = [_entry(one) | {"cleaned": one.folder in done} for one in surveys]
        output.print_runs_json(runs, (*findings, *failures))
    return status


def _survey(options: Options) -> tuple[list[Survey], list[Finding]]:
    folders = list({folder.path.resolve(): folder for folder in options.run_folders()}.values())
    branches = branches_under([options.run_root(), *(folder.path.parent for folder in folders)])
    policy = Policy(
        options.keep,
        options.keep_every,
        spares_parents=not options.runs,
        keeps_results=options.keep_results,
        drops_samples=options.samples,
    )
    surveys, findings = [], list[Finding]()
    for folder, state in zip(folders, launch.states(folders), strict=True):
        try:
            surveys.append(survey(folder, state, policy, branches))
        except RlrunError as problem:
            spared = f"{folder.path.name} is spared. "
            findings += [replace(one, level="warning", message=spared + one.message) for one in problem.findings]
        except OSError as problem:
            message = f"{folder.path.name} is spared. {problem.filename} cannot be read: {problem.strerror}."
            findings.append(warning("damaged-run-folder", message))
    return surveys, findings


def _ask(wanted: Sequence[Survey], stream: TextIO) -> str | None:
    """Ask for confirmation, and return the answer; None if standard input is closed."""
    print(f"Delete them, and free {_freed(wanted)}? [y/N] ", end="", file=stream, flush=True)
    line = sys.stdin.readline() if sys.stdin else ""
    if not (line and sys.stdin.isatty()):
        print(file=stream)
    return line.strip().lower() if line else None


def _freed(surveys: Sequence[Survey]) -> str:
    return f"{decimal(sum(one.freed_bytes for one in surveys))} in {count(len(surveys), 'run')}"


def _entry(one: Survey) -> dict[str, Any]:
    return {
        "id": shown_id(one.folder.path, one.record.id),
        "name": one.record.name,
        "dir": str(one.folder.path),
        "state": one.state.state,
        "bytes": one.bytes,
        "freed_bytes": one.freed_bytes,
        "keeps": one.kept_steps,
        "deletes": [str(path) for path in one.removed],
        "spared": one.spared,
    }


def _print(surveys: Sequence[Survey], stream: TextIO) -> None:
    rows = [["id", "state", "size", "frees", "keeps", "deletes", "name"]]
    for one in surveys:
        drops_samples = one.folder.path / sample_log.FOLDER in one.removed
        torn = len(one.removed) - len(one.removed_steps) - drops_samples
        deletes = " and ".join(filter(None, [_steps(one.removed_steps), f"{torn} torn" if torn else ""]))
        deletes += f", with the best ({one.best_step})" if one.best_step in one.removed_steps else ""
        deletes = "; ".join(filter(None, [f"none: {one.spared}" if one.spared else deletes, "samples" * drops_samples]))
        sizes = decimal(one.bytes), decimal(one.freed_bytes) if one.removed else "-"
        cells = [_steps(one.kept_steps) or "-", deletes or "-"]
        rows.append([shown_id(one.folder.path, one.record.id), one.state.state, *sizes, *cells, one.record.name])
    if surveys:
        output.print_table(rows, stream)
        print(file=stream)


def _steps(steps: Sequence[int]) -> str:
    if len(steps) > _STEPS_SHOWN:
        return f"{len(steps):,} from {steps[0]} to {steps[-1]}"
    return ", ".join(map(str, steps))
