"""rlrun from Python: the command line's overrides in, plain dicts out."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlrun import launch, report
from rlrun.config.overrides import format_value, literal
from rlrun.findings import Finding, RlrunError, error
from rlrun.plan.planner import Plan, Request, make_plan, run_root

Row = dict[str, Any]
PathName = str | os.PathLike[str]
Overrides = str | Mapping[str, Any]
Grid = Mapping[str, Iterable[Any]]
Runs = PathName | Row | Iterable[PathName | Row]


def dry_run(
    *overrides: Overrides,
    grid: Grid | None = None,
    multirun: bool = False,
    config_dirs: PathName | Iterable[PathName] = (),
    from_env: bool = False,
    allow_left_behind: bool = False,
    strict: bool = False,
    fresh: bool = False,
    yes: bool = False,
    deep: bool = False,
    from_run: PathName | Row | None = None,
    allow_changed_code: bool = False,
) -> dict[str, Any]:
    """Return the plan that `train --dry-run --json` prints. Write nothing, and raise `RlrunError` if it is refused.

    An override is a word of the command line, or a dict of keys and Python values. `grid` gives each swept key
    its values. `from_run` is `--from`: a `run.json`, or a run as `load_runs` takes it. The other arguments are
    `train`'s flags.
    """
    request = Request(
        overrides=_words(overrides, grid),
        multirun=multirun or bool(grid),
        config_dirs=_folders(config_dirs),
        from_env=from_env,
        allow_left_behind=allow_left_behind,
        fresh=fresh,
        yes=yes,
        deep=deep,
        from_run=None if from_run is None else _reference(from_run),
        allow_changed_code=allow_changed_code,
    )
    return _accepted_plan(request, launching=False, strict=strict).to_json()


def train(
    *overrides: Overrides,
    grid: Grid | None = None,
    multirun: bool = False,
    config_dirs: PathName | Iterable[PathName] = (),
    from_env: bool = False,
    allow_left_behind: bool = False,
    strict: bool = False,
    fresh: bool = False,
    yes: bool = False,
    deep: bool = False,
    from_run: PathName | Row | None = None,
    allow_changed_code: bool = False,
    wait: bool = False,
    detach: bool = False,
    watch: Callable[[Row], object] | None = None,
) -> list[Row]:
    """Launch what `dry_run` plans, and return the runs as `load_runs` does, each with a `remark`.

    Local runs are followed to their end unless `detach`, and others with `wait`. `watch` is called with a run's `id`,
    `name`, `state` and newest metrics whenever they change. A run that fails raises nothing: its `state` is "failed".
    """
    request = Request(
        overrides=_words(overrides, grid),
        multirun=multirun or bool(grid),
        config_dirs=_folders(config_dirs),
        from_env=from_env,
        allow_left_behind=allow_left_behind,
        fresh=fresh,
        yes=yes,
        deep=deep,
        from_run=None if from_run is None else _reference(from_run),
        allow_changed_code=allow_changed_code,
    )
    plan = _accepted_plan(request, launching=True, strict=strict)
    _warn(plan.all_findings(), depth=1)

    def watcher(progress: launch.Progress) -> None:
        if watch:
            labels = {"id": progress.job.id, "name": progress.job.name, "state": progress.state}
            watch({**labels, **(progress.rows[-1] if progress.rows else {}), "step": progress.step})

    jobs = [run.job for run in plan.runs]
    launch.download(jobs, fresh=fresh)
    results = launch.launch(jobs, watcher, fresh=fresh, wait=wait, detach=detach, allow_changed_code=allow_changed_code)
    if launch.was_interrupted(results):
        raise KeyboardInterrupt  # The launcher took the signal, but the caller's loop must stop too.
    outcomes = {str(result.job.directory): {"state": result.state, "remark": result.remark} for result in results}
    return [row | outcomes[row["dir"]] for row in load_runs(list(outcomes))]


def load_runs(runs: Runs | None = None, *, root: PathName | None = None) -> list[Row]:
    """Return a dict for each run: `id`, `name`, `dir`, `state`, `step`, `steps`, `seed`, what varied, the last metrics.

    `runs` is one or more of: an id, a name, a sweep, a folder, or a dict that `train` or this function returned.
    None is every run under `root`, which by default is that of a bare `train`.
    """
    results = _load(runs, root)
    return results.run_rows() if results else []


def load_steps(runs: Runs | None = None, *, root: PathName | None = None) -> list[Row]:
    """Return a dict for each step: `id`, `name`, `seed`, what varied, `step`, and each metric, or None.

    `runs` and `root` select the runs as they do for `load_runs`.
    """
    results = _load(runs, root)
    return results.step_rows() if results else []


def _accepted_plan(request: Request, *, launching: bool, strict: bool) -> Plan:
    plan = make_plan(request, use_network=launching)
    if plan.is_refused(launching=launching, strict=strict):
        raise RlrunError(*(finding for finding in plan.all_findings() if finding.level != "note"))
    return plan


def _load(runs: Runs | None, root: PathName | None) -> report.Results | None:
    """Load the runs. Return None for an empty selection, which must not mean every run."""
    references = [] if runs is None else [_reference(run) for run in _listed(runs)]
    if runs is not None and not references:
        return None
    results = report.load(references, lambda: run_root(None if root is None else os.fspath(root), ()))
    _warn(results.findings, depth=2)
    return results


def _reference(run: object) -> str:
    named = run.get("dir") if isinstance(run, Mapping) else run
    if not isinstance(named, str | os.PathLike):
        raise RlrunError(error("usage", f"{run!r} is no run. Give an id, a name, a folder, or a dict with a `dir`."))
    return str(os.fspath(named))


def _warn(findings: Iterable[Finding], depth: int) -> None:
    """Issue Python warnings. `depth` counts the calls since the user's own line, which is the one to show."""
    for finding in findings:
        if finding.level == "warning":
            warnings.warn(f"{finding.code}: {finding.message}", stacklevel=depth + 2)


def _folders(config_dirs: Any) -> list[str]:
    return [os.fspath(folder) for folder in _listed(config_dirs)]


def _words(overrides: Iterable[Overrides], grid: Grid | None) -> list[str]:
    words = []
    for override in overrides:
        if isinstance(override, str):
            words.append(override)
        elif isinstance(override, Mapping):
            words += [f"{key}={format_value(_plain(key, value))}" for key, value in override.items()]
        else:
            kind = type(override).__name__
            message = f'An override is "KEY=VALUE" or a dict, not {kind}. To unpack a list, write *list.'
            raise RlrunError(error("bad-override", message))
    for key, given in (grid or {}).items():
        values = _listed(given)
        if not values:
            raise RlrunError(error("bad-override", f"The grid has no values for {key}. Give it at least one.", key))
        words.append(f"{key}={','.join(format_value(_plain(key, value)) for value in values)}")
    return words


def _plain(key: str, value: Any) -> Any:
    """Convert a Python value to one of the override grammar. Text stays text: `${` in it is not interpolated."""
    if hasattr(value, "tolist"):  # A NumPy number or array.
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        return literal(os.fspath(value))
    if isinstance(value, Mapping):
        return {name: _plain(key, inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(key, inner) for inner in value]
    if value is None or isinstance(value, int | float):
        return value
    kind = type(value).__name__
    message = f"{key} has the type {kind}, but must be text, a path, a number, a boolean, None or a list."
    raise RlrunError(error("bad-value", message, key))


def _listed(given: Any) -> list[Any]:
    """Return `given` as a list; a single value becomes a list of one."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]
