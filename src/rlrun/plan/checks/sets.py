"""Checks of named data sets: what a mix needs, and what a backend cannot tell apart."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun.backends.base import Backend
from rlrun.config.compose import Composed
from rlrun.config.layers import Rank
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, warning
from rlrun.store.job import Job


def check(composed: Composed, job: Job, backend: Backend) -> Iterator[Finding]:
    run, data = job.run, job.facts.env and job.facts.env.data
    if not (data and data.is_named):
        return
    for one in data.train:
        if not one.rows:
            message = f"{one.scan.source.key} has no row left to train on, after {one.scan.rows:,} held out."
            yield error("too-few-prompts", message, "env.train_data", otherwise="more rows, or env.eval_data=FILE")
    if run.env.is_mix and run.run.epochs:
        message = f"run.epochs is {run.run.epochs}, but a mix has no epoch: its sets are used up at different rates."
        yield error("conflict", message, "run.epochs", "env.train_data", fix=[f"run.steps={job.facts.steps or 1}"])
    if not job.command.logs_samples:
        cause = f"rlrun cannot see the samples of this {backend.title} (docs/watching.md)"
        if len(data.eval) > 1 and (run.run.eval_every or run.evaluates_only):
            message = f"{cause}, so it cannot score {' and '.join(one.name for one in data.eval)} apart."
            yield error("unsupported", message, "env.eval_data", otherwise="one set, or a list, in env.eval_data")
        if run.env.is_mix:
            yield warning("no-set-curves", f"{cause}, so the sets of the mix get no curves.", "env.train_data")
    yield from _check_temperatures(run, backend)
    yield from _check_unused_keys(composed)


def _check_temperatures(run: Run, backend: Backend) -> Iterator[Finding]:
    sampling = run.eval_sampling
    hottest = max((temperature for _, temperature in sampling.values()), default=0)
    if (
        cooler := [name for name, way in sampling.items() if way[1] < hottest]
    ) and not backend.has_temperature_for_each_set:
        message = f"{backend.title} evaluates all held-out sets at one temperature."
        fix = [f"env.eval_data.{name}.temperature={hottest:g}" for name in cooler]
        yield error("unsupported", message, "env.eval_data", fix=fix, otherwise="one other temperature for all")
    for name, (samples, temperature) in sampling.items():
        if name and samples > 1 and not temperature:
            message, key = (
                f"The {samples} greedy samples of each prompt of {name} are all alike.",
                f"env.eval_data.{name}",
            )
            yield warning("no-effect", message, f"{key}.samples", fix=[f"{key}.temperature=1"])


def _check_unused_keys(composed: Composed) -> Iterator[Finding]:
    """Warn of a key of the user's that every set has its own value for."""
    env = composed.run.env
    held_out = list(env.eval_data.values()) if isinstance(env.eval_data, dict) else []
    is_unused = {
        "env.reward": all(reward != env.reward for reward, _ in env.rewards),
        "rollout.eval_samples": held_out and all(one.samples for one in held_out),
        "rollout.eval_temperature": held_out and all(one.temperature is not None for one in held_out),
    }
    for key, unused in is_unused.items():
        origin = composed.settings.origins.get(key)
        if unused and composed.run.value(key) and origin and origin.rank > Rank.PACKAGED:
            yield warning("no-effect", f"{key} has no effect, as every named set has its own.", key)
