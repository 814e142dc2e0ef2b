"""Whether runs' scores measure the same thing."""

from __future__ import annotations

from collections.abc import Iterable

from rlrun.report.run import LoadedRun


def difference(runs: Iterable[LoadedRun], metric: str) -> str | None:
    """Name what keeps the runs' values of this metric from being compared, if anything."""
    runs = list(runs)
    if metric not in ("reward", "eval_reward"):
        return None
    if len(set(map(_grader, runs))) > 1:
        return "reward"
    if metric == "reward":
        return "training data" if _differ(runs, [run.facts.digests.get("env.train_data") for run in runs]) else None
    left_out = {run.held_out.too_long for run in runs if run.held_out} - {None}
    # A record from before `held_out` has only the digest in its id, which covers the prompts' wording too.
    is_recorded = all(run.held_out for run in runs)
    rows = [run.held_out.digest if run.held_out and is_recorded else _eval_data(run) for run in runs]
    return "held-out rows" if len(left_out) > 1 or _differ(runs, rows) else None


def _grader(run: LoadedRun) -> str | None:
    env = run.config.env
    return run.facts.digests.get("env.reward") or env.reward or env.name


def _eval_data(run: LoadedRun) -> str | None:
    env = run.config.env
    name = (env.eval_data or env.train_data) if env.is_portable else None
    return run.facts.digests.get("env.eval_data") or name


def _differ(runs: list[LoadedRun], digests: list[str | None]) -> bool:
    """Tell whether the runs' data differ. For a native env, each backend has its own file of the same problems."""
    readers = [None if run.config.env.is_portable else run.config.backend.name for run in runs]
    return len(set(zip(readers, digests, strict=True))) > len(set(readers))
