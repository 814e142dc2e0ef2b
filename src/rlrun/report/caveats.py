"""What a reader must know before believing the ranking."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlrun.findings import Finding, count, difference, note, warning
from rlrun.plan.costs import in_figures
from rlrun.report.measure import UNITS, Measure, at_equal_cost
from rlrun.report.results import LoadedRun, Results, backend_of, task_difference
from rlrun.report.variants import Variant, rank
from rlrun.runtime.reward_failures import read_failures

_LISTED = 6
UNEQUAL = 1.25
"""Costs that differ by this factor are worth a word."""
_BOOKKEEPING = ("run.keep_", "run.exit_", "run.save_")


@dataclass(frozen=True)
class Caveat:
    """A finding about a report, with the runs that it concerns."""

    finding: Finding
    runs: Sequence[LoadedRun] = ()
    """The message names only the first few."""

    def to_json(self) -> dict[str, Any]:
        return {**self.finding.to_json(), "runs": [run.id for run in self.runs]}


def find_caveats(results: Results, variants: Sequence[Variant], measure: Measure) -> list[Caveat]:
    counted = {run for variant in variants for run in variant.runs}
    runs = [run for run in results.runs if run in counted]
    return [
        *map(Caveat, results.findings),
        *_failed(runs),
        *_unhealthy(runs),
        *_ungraded(runs),
        *_stopped(runs),
        *_halved(variants),
        *_unscored([run for run in runs if not run.dropped_at], measure),
        *(_interpolated(runs, measure) if measure.by else _unequal_lengths(runs, measure)),
        *_unequal_costs(variants, measure),
        *_only_evaluated(runs, measure),
        *_different_tasks(runs, measure),
        *_backend_differences(variants),
        *_repeats([run for run in results.runs if run not in counted]),
        *_followers(results.varied.followers),
    ]


def _failed(runs: Sequence[LoadedRun]) -> Iterator[Caveat]:
    by_reason = defaultdict(list)
    for run in runs:
        if run.state.state == "failed":
            cause = f"; likely cause: {run.cause}" if run.cause else ""
            by_reason[f"{run.state.reason or 'no reason was recorded'}{cause}"].append(run)
    for reason, failed in by_reason.items():
        message = f"{_named(failed)} failed: {reason}. See `rlrun logs {failed[0].id}`."
        yield Caveat(warning("run-failed", message), failed)


def _stopped(runs: Sequence[LoadedRun]) -> Iterator[Caveat]:
    for by, cause in {"rule": "A rule", "budget": "The budget", "halt": "A halt of the halving"}.items():
        if stopped := [run for run in runs if run.state.stopped_by == by]:
            message = f"{cause} stopped {_named(stopped)}. For the first, {stopped[0].state.reason}."
            yield Caveat(note("run-stopped", message), stopped)


def _halved(variants: Sequence[Variant]) -> Iterator[Caveat]:
    if dropped := [variant for variant in variants if variant.dropped_at]:
        message = (
            f"A halving dropped {count(len(dropped), 'setting')}, and a slow starter among them might have ended "
            "higher. The others were picked for doing well on these seeds, so new seeds may score a little lower."
        )
        yield Caveat(note("halved", message), [run for variant in dropped for run in variant.runs])


def _unequal_costs(variants: Sequence[Variant], measure: Measure) -> Iterator[Caveat]:
    """Say who leads at equal cost, where equal steps are not that."""
    scored = [variant for variant in variants if variant.scores and not variant.runs[0].config.evaluates_only]
    for by, unit in reversed(UNITS.items()) if not measure.by else ():
        costs = [variant.cost(by, measure) or 0 for variant in scored]
        if costs and 0 < UNEQUAL * min(costs) < max(costs):
            runs = [run for variant in scored for run in variant.runs if run.costs[by][-1]]
            equal = at_equal_cost(measure, runs, by)
            first = rank([(variant.values, variant.runs) for variant in scored], equal)[0]
            place = 1 + [variant.values for variant in variants].index(first.values)
            message = (
                f"The settings are compared after spending from {in_figures(min(costs))} to {in_figures(max(costs))} "
                f"{unit} a run. By {equal}, #{place} comes first: --by {by} shows that ranking."
            )
            yield Caveat(note("costs-differ", message))
            return


def _interpolated(runs: Sequence[LoadedRun], measure: Measure) -> Iterator[Caveat]:
    def is_before_the_first(run: LoadedRun) -> bool:
        return 0 < (measure.step_of(run) or 0) < min(filter(None, run.curves.get(measure.metric, ())), default=0)

    if early := list(filter(is_before_the_first, runs)):
        message = (
            f"{_named(early)} reached that cost before logging {measure.metric} after step 0, so their scores are "
            "rough. Evaluate more often, or give a higher cost with --at."
        )
        yield Caveat(warning("rough-score", message), early)


def _unhealthy(runs: Sequence[LoadedRun]) -> Iterator[Caveat]:
    """Give each remark on health once, with the first run's figures."""
    by_code = defaultdict(list)
    for run in runs:
        for remark in run.remarks:
            by_code[remark.code].append((run, remark))
    for (first, remark), *others in by_code.values():
        also = [run for run, _ in others]
        more = f" So too for {_named(also)}; `rlrun status` has their figures." if also else ""
        yield Caveat(replace(remark, message=f"{first.id}: {remark.message}{more}"), [first, *also])


def _ungraded(runs: Sequence[LoadedRun]) -> Iterator[Caveat]:
    totals = {run: read_failures(run.path).total for run in runs}
    if ungraded := [run for run in runs if totals[run]]:
        message = (
            f"The reward failed on {count(sum(totals.values()), 'sample')} of {_named(ungraded)}. They count "
            "as the lowest score, or as env.failed_reward. `rlrun logs` has the errors."
        )
        yield Caveat(warning("reward-failed", message), ungraded)


def _unscored(runs: Sequence[LoadedRun], measure: Measure) -> Iterator[Caveat]:
    unscored = [run for run in runs if measure.step_of(run) is None]
    if waiting := [run for run in unscored if run.state.is_live or run.state.is_waiting]:
        yield Caveat(note("not-there-yet", f"Left out for now, with no {measure} yet: {_named(waiting)}."), waiting)
    if ended := [run for run in unscored if not (run.state.is_live or run.state.is_waiting)]:
        message = (
            f"Left out, having ended with no finite {measure}: {_named(ended)}. "
            "If they went badly, their settings look better than they are."
        )
        if all(_is_scored_later(run, measure) for run in ended):
            message = (
                f"Left out, with no {measure}, though scored at a later step: {_named(ended)}. "
                "--step N chooses another step, and --step end takes each finished run's last."
            )
        yield Caveat(warning("no-score", message), ended)


def _is_scored_later(run: LoadedRun, measure: Measure) -> bool:
    return isinstance(measure.step, int) and any(step > measure.step for step in run.curves.get(measure.metric, ()))


def _unequal_lengths(runs: Sequence[LoadedRun], measure: Measure) -> Iterator[Caveat]:
    steps = {run: measure.step_of(run) for run in runs if not run.config.evaluates_only}
    scored = {run: step for run, step in steps.items() if step is not None}
    first, last = min(scored.values(), default=0), max(scored.values(), default=0)
    if first < last:
        message = f"The runs are compared at different steps, from {first} to {last}. Without --step they share one."
        yield Caveat(warning("different-steps", message), list(scored))
    elif longer := [run for run in scored if max(run.curves[measure.metric]) > last]:
        furthest = max(max(run.curves[measure.metric]) for run in longer)
        message = (
            f"All are compared at step {last}, though {count(len(longer), 'run')} went further, up to step {furthest}. "
            "--step N chooses another, and --step end takes each finished run's last."
        )
        yield Caveat(note("went-further", message), longer)


def _only_evaluated(runs: Sequence[LoadedRun], measure: Measure) -> Iterator[Caveat]:
    evaluated = [run for run in runs if run.config.evaluates_only and measure.step_of(run) is not None]
    if evaluated and measure.step != 0:
        yield Caveat(note("only-evaluated", f"Not trained, and so scored at step 0: {_named(evaluated)}."), evaluated)


def _different_tasks(runs: Sequence[LoadedRun], measure: Measure) -> Iterator[Caveat]:
    if what := task_difference(runs, measure.metric):
        names = _listing(sorted({run.config.env.name for run in runs}))
        message = (
            f"The runs differ in their {what} (env {names}), so their scores are on different scales. "
            "Name the runs to compare; `rlrun diff` shows how two differ."
        )
        yield Caveat(warning("different-tasks", message, "env.name", "env.reward", "env.eval_data"))


def _backend_differences(variants: Sequence[Variant]) -> Iterator[Caveat]:
    """Report what a backend computes differently, where that affects only some of the variants."""
    trainers = {_trainer(variant.runs[0]) for variant in variants}
    if len(trainers) < 2:
        return
    touched = defaultdict[Finding, dict[int, Variant]](dict)
    for place, variant in enumerate(variants, 1):
        for finding in _differences(variant.runs[0]):
            touched[finding][place] = variant
    for finding, some in touched.items():
        if len(some) < len(variants):
            runs = [run for variant in some.values() for run in variant.runs]
            message = f"{count(len(runs), 'run')} ({_listing([f'#{place}' for place in some])}): {finding.message}"
            yield Caveat(replace(finding, level="note", message=message), runs)


def _trainer(run: LoadedRun) -> tuple[str | None, ...]:
    return run.config.backend.name, run.config.backend.version, run.config.training_engine


def _differences(run: LoadedRun) -> Iterator[Finding]:
    backend, env = backend_of(run.config), run.config.env
    for finding in backend.check(run.config.with_episodes_merged(), run.facts):
        if finding.is_difference and not any(key.startswith(_BOOKKEEPING) for key in finding.keys):
            yield finding
    if not env.is_portable:
        yield difference("reward-differs", f"env={env.name} is graded by {backend.title}'s own code.", "env.reward")


def _repeats(runs: Sequence[LoadedRun]) -> Iterator[Caveat]:
    if runs:
        message = f"Left out, since another folder has the same setting and seed: {_named(runs)}."
        yield Caveat(note("repeated-run", message), runs)


def _followers(keys: Sequence[str]) -> Iterator[Caveat]:
    if keys:
        message = f"Along with the table's columns, these change too: {_listing(keys)}. `rlrun diff` shows how."
        yield Caveat(note("also-varies", message, *keys))


def _named(runs: Sequence[LoadedRun]) -> str:
    return f"{count(len(runs), 'run')} ({_listing([run.id for run in runs])})"


def _listing(words: Sequence[str]) -> str:
    return ", ".join(words[:_LISTED]) + (f" and {len(words) - _LISTED:,} more" if len(words) > _LISTED else "")
