"""Checks of a run's memory estimate, with the nearest settings that fit."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from rlrun.backends.base import Backend, Facts
from rlrun.config.overrides import assignment, removal
from rlrun.config.schema import Run
from rlrun.findings import Finding, note, shell_words, warning
from rlrun.memory.estimate import Estimate, Parts, estimate
from rlrun.memory.search import nearest_fits
from rlrun.memory.usage import GIB, Remedy, Usage
from rlrun.plan.checks import config

MOST_SEARCHES = 24
"""In one plan. A sweep shows only a few findings of a kind, and a search takes as long as planning a hundred points."""

_NAMES = {"optimizer": "optimiser", "kv_cache": "KV cache", "working_copies": "weight copies"}
_SLURM_UNITS = {"K": 2**10, "": 2**20, "M": 2**20, "G": 2**30, "T": 2**40}


def in_gib(size: float) -> str:
    gib = size / GIB
    if gib >= 100:
        return f"{gib:,.0f}"
    return f"{gib:.1f}".removesuffix(".0") if gib >= 0.095 else f"{gib:.1g}"


def itemised(parts: Parts, most: int) -> str:
    """List the largest parts by name, and the others together."""
    ranked = sorted(((size, name) for name, size in parts.items() if size), reverse=True)
    if len(ranked) > most + 1:
        ranked[most:] = [(sum(size for size, _ in ranked[most:]), "other")]
    return ", ".join(f"{_NAMES.get(name, name.replace('_', ' '))} {in_gib(size)}" for size, name in ranked)


class MemoryAdvisor:
    """Estimates each run of a plan. The points of a sweep share its searches for settings that fit."""

    def __init__(self) -> None:
        self._searches: dict[Hashable, list[list[str]]] = {}

    def assess(self, run: Run, backend: Backend, facts: Facts) -> tuple[Estimate | None, Sequence[Finding]]:
        try:
            usage = backend.memory(run, facts)
            return (estimate(usage), list(self._findings(run, backend, facts, usage))) if usage else (None, ())
        except OverflowError:  # Counts have no upper bound.
            return None, ()

    def _findings(self, run: Run, backend: Backend, facts: Facts, usage: Usage) -> Iterator[Finding]:
        found = estimate(usage)
        yield from _host_memory(run, found)
        if found.fits is not False:
            return
        message, largest = " ".join(_problems(found)), usage.largest_pass
        is_tight = estimate(replace(usage, largest_pass=replace(largest, tokens=largest.likely_tokens))).fits
        if is_tight:
            message += " That is if every sample of a pass reaches its limit; it fits if most reach half."
        fixes = self._fixes(run, backend, facts, usage)
        if fixes is None:
            message += " Plan this point alone to see the nearest settings that fit."
        elif not fixes:
            message += " No nearby settings fit: it takes shorter samples, a smaller model or GPUs with more memory."
        fix, *others = fixes or [[]]
        key, otherwise = "hardware.gpu_memory_gib", ", or ".join(map(shell_words, others))
        if is_tight:
            yield note("memory-tight", message, key, fix=fix, otherwise=otherwise)
        else:
            yield warning("memory", message, key, fix=fix, otherwise=otherwise)

    def _fixes(self, run: Run, backend: Backend, facts: Facts, usage: Usage) -> list[list[str]] | None:
        """Return the sets of overrides that fit, best first, or None once the plan has used up its searches."""
        algorithm = run.algorithm
        batch = (algorithm.prompts_per_step, algorithm.group_size, algorithm.minibatches, algorithm.loss_aggregation)
        sizing = (run.optim.micro_batch_size, run.optim.micro_batch_tokens, run.optim.offload, run.rollout.engine_gpus)
        trainer = (run.backend.name, run.backend.version, run.backend.engine, repr(run.native_args), run.launcher.name)
        key = (usage, batch, sizing, trainer, run.rollout.separate_gpus)
        if key not in self._searches and len(self._searches) < MOST_SEARCHES:
            self._searches[key] = _search(run, backend, facts)
        return self._searches.get(key)


def _problems(found: Estimate) -> Iterator[str]:
    loads = found.loads
    engine_is_short = loads.get("engine", 0) > 1
    if loads["training"] > 1 or not engine_is_short:
        phase, parts = ("Training", found.training) if loads["training"] > 1 else ("Generating", found.generating)
        yield (
            f"{phase} needs an estimated {in_gib(sum(parts.values()))} GiB on a GPU that has "
            f"{in_gib(found.capacity or 0)} ({itemised(parts, 3)})."
        )
    if engine_is_short:
        yield (
            f"An engine needs an estimated {in_gib(found.engine_need)} GiB a GPU for its weights and one longest "
            f"sample, but rollout.engine_memory_fraction gives it {in_gib(found.engine_room or 0)}."
        )


def _search(run: Run, backend: Backend, facts: Facts) -> list[list[str]]:
    def objections(one: Run) -> set[tuple[str, tuple[str, ...]]]:
        found = (*config.check(one, backend, facts), *backend.check(one, facts))
        return {(finding.code, finding.keys) for finding in found if finding.level in ("error", "warning")}

    support, already = backend.support_of(run), objections(run)
    remedies = nearest_fits(
        run,
        describe=lambda one: backend.memory(one, facts),
        accepts=lambda one: objections(one) <= already,
        allows=lambda key: key not in support or support[key].allowed(key) is None,
    )
    return [_overrides(remedy, run) for remedy in remedies]


def _overrides(remedy: Remedy, run: Run) -> list[str]:
    overrides = [removal(key) if value is None else assignment(key, value) for key, value in remedy]
    if "hardware.nodes" in dict(remedy) and not run.launcher.properties.is_multi_node:
        overrides.append("launcher=slurm")
    return overrides


def _host_memory(run: Run, found: Estimate) -> Iterator[Finding]:
    asked = re.fullmatch(r"(\d{1,15})([KMGT]?)B?", (run.launcher.memory or "").upper())
    if asked and 0 < int(asked[1]) * _SLURM_UNITS[asked[2]] < found.host_bytes:
        message = (
            f"A node needs an estimated {in_gib(found.host_bytes)} GiB of host memory or more, but "
            f"launcher.memory={run.launcher.memory}. A value of 0 asks for all that it has."
        )
        yield warning("host-memory", message, "launcher.memory", fix=["launcher.memory=0"])
