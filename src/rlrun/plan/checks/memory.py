"""The memory estimate of each run, and what there is to say when it does not fit."""

from __future__ import annotations

import re
import shlex
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from rlrun.backends.base import Backend, Facts
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, note, warning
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
    return f"{gib:,.0f}" if gib >= 100 else f"{gib:.1f}".removesuffix(".0") if gib >= 0.095 else f"{gib:.1g}"


def itemised(parts: Parts, most: int) -> str:
    """The largest parts by name, and the others together."""
    ranked = sorted(((size, name) for name, size in parts.items() if size), reverse=True)
    if len(ranked) > most + 1:
        ranked[most:] = [(sum(size for size, _ in ranked[most:]), "other")]
    return ", ".join(f"{_NAMES.get(name, name.replace('_', ' '))} {in_gib(size)}" for size, name in ranked)


class Advisor:
    """One for a plan, so that the points of a sweep share its searches."""

    def __init__(self) -> None:
        self._fixes: dict[Hashable, str] = {}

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
        problem, fix = " ".join(_problems(found)), self._fix(run, backend, facts, usage)
        largest = usage.largest_pass
        if estimate(replace(usage, largest_pass=replace(largest, tokens=largest.likely_tokens))).fits:
            message = (
                f"{problem} That is if every sample of a pass reaches its limit; it fits if most reach half. {fix}"
            )
            yield note("memory-tight", message, "hardware.gpu_memory_gib")
        else:
            yield warning("memory", f"{problem} {fix}", "hardware.gpu_memory_gib")

    def _fix(self, run: Run, backend: Backend, facts: Facts, usage: Usage) -> str:
        algorithm = run.algorithm
        batch = (algorithm.prompts_per_step, algorithm.group_size, algorithm.minibatches, algorithm.loss_aggregation)
        sizing = (run.optim.micro_batch_size, run.optim.micro_batch_tokens, run.optim.offload, run.rollout.engine_gpus)
        trainer = (run.backend.name, run.backend.version, run.backend.engine, repr(run.native_args), run.launcher.name)
        key = (usage, batch, sizing, trainer, run.rollout.separate_gpus)
        if key not in self._fixes:
            if len(self._fixes) >= MOST_SEARCHES:
                return "Plan this point alone to see the nearest settings that fit."
            self._fixes[key] = _fix(run, backend, facts)
        return self._fixes[key]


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


def _fix(run: Run, backend: Backend, facts: Facts) -> str:
    def objections(one: Run) -> set[tuple[str, tuple[str, ...]]]:
        found = (*config.check(one, backend, facts), *backend.check(one, facts))
        return {(finding.code, finding.keys) for finding in found if finding.level in ("error", "warning")}

    support, already = backend.support_for(run.backend.version), objections(run)
    remedies = nearest_fits(
        run,
        describe=lambda one: backend.memory(one, facts),
        accepts=lambda one: objections(one) <= already,
        allows=lambda key: key not in support or support[key].allowed(key) is None,
    )
    if not remedies:
        return "No nearby settings fit: it takes shorter samples, a smaller model or GPUs with more memory."
    return f"Try {', or '.join(_as_typed(remedy, run) for remedy in remedies)}."


def _as_typed(remedy: Remedy, run: Run) -> str:
    words = [f"~{key}" if value is None else f"{key}={format_value(value)}" for key, value in remedy]
    if run.launcher.name == "local" and "hardware.nodes" in dict(remedy):
        words.append("launcher=slurm")
    return shlex.join(words)


def _host_memory(run: Run, found: Estimate) -> Iterator[Finding]:
    asked = re.fullmatch(r"(\d{1,15})([KMGT]?)B?", (run.launcher.memory or "").upper())
    if asked and 0 < int(asked[1]) * _SLURM_UNITS[asked[2]] < found.host_bytes:
        message = (
            f"A node needs an estimated {in_gib(found.host_bytes)} GiB of host memory or more, but "
            f"launcher.memory={run.launcher.memory}. Use launcher.memory=0, which asks for all that it has."
        )
        yield warning("host-memory", message, "launcher.memory")
