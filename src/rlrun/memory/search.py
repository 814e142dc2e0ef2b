"""The nearest settings under which a run fits."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rlrun.config.schema import Run
from rlrun.memory.estimate import estimate
from rlrun.memory.usage import Remedy, Usage

Choice = tuple[int, ...]
"""How many steps each knob is turned."""

MAX_PROPOSALS, MAX_TRIES = 3, 1500
_TRIES_FOR_ALTERNATIVES = 150
_EXCESS_WEIGHT = 6
"""The cost that halving the excess memory is worth. It makes the search go deep before it goes wide."""
_MAX_EXTRA_COST = 6
"""An alternative that costs this much more than the best is not worth reading."""
_GPUS_PER_NODE, _LORA_RANK = 8, 32


class Knob(NamedTuple):
    """One way to save memory, as a series of ever stronger settings."""

    cost: float
    """The cost of each step. Losing speed is cheap, and more hardware is expensive."""
    steps: Sequence[Remedy]


def nearest_fits(
    run: Run, describe: Callable[[Run], Usage | None], accepts: Callable[[Run], bool], allows: Callable[[str], bool]
) -> list[Remedy]:
    """Return up to three sets of overrides under which the run fits, cheapest first. None has a needless step.

    `allows` says whether the backend has a key at all, and `accepts` whether it would take a run.
    """

    def works(one: Run) -> bool:
        its_usage = describe(one)
        return its_usage is not None and bool(estimate(its_usage).fits) and accepts(one)

    usage = describe(run)
    knobs = [knob for knob in _knobs(run, usage) if knob.steps and allows(knob.steps[0][0][0])] if usage else []
    found = _Search(run, knobs, describe, accepts).best()
    # LoRA makes it another experiment, so it comes last, and only where the others take more hardware.
    needs_hardware = not found or any(key.startswith("hardware.") for key, _ in found[0])
    if needs_hardware and not run.model.lora.rank and allows("model.lora.rank"):
        adapters: Remedy = (("model.lora.rank", _LORA_RANK),)
        adapted = _Search(_apply(run, adapters), knobs, describe, accepts).best()
        if adapted and not works(_apply(run, adapted[0])):
            found[MAX_PROPOSALS - 1 :] = [(*adapters, *adapted[0])]
    return found


class _Search:
    """A best-first search over how far each knob is turned."""

    def __init__(
        self, run: Run, knobs: Sequence[Knob], describe: Callable[[Run], Usage | None], accepts: Callable[[Run], bool]
    ) -> None:
        self._run, self._knobs, self._describe, self._accepts = run, knobs, describe, accepts
        self._excesses: dict[Choice, float] = {}
        self._results: dict[Choice, bool] = {}

    def best(self) -> list[Remedy]:
        start: Choice = (0,) * len(self._knobs)
        queue, seen, tries = [(0.0, start)], {start}, MAX_TRIES
        weight = _EXCESS_WEIGHT * max(self._excess(start), 1)
        found: set[Choice] = set()
        while queue and len(self._excesses) < tries:
            choice = heapq.heappop(queue)[1]
            if any(all(step or not other for step, other in zip(choice, one, strict=True)) for one in found):
                continue
            if self._works(choice):
                found.add(self._minimal(choice))
                tries = min(tries, len(self._excesses) + _TRIES_FOR_ALTERNATIVES)
                continue
            for further in self._one_step_further(choice):
                # A step that saves nothing may still be the way to one that does, or to a split that divides.
                if further not in seen and self._excess(further) <= self._excess(choice) + 0.5:
                    seen.add(further)
                    heapq.heappush(queue, (self._cost(further) + weight * self._excess(further), further))
        ranked = sorted(found, key=lambda one: (self._cost(one), one))[:MAX_PROPOSALS]
        return [self._remedy(one) for one in ranked if self._cost(one) <= self._cost(ranked[0]) + _MAX_EXTRA_COST]

    def _one_step_further(self, choice: Choice) -> Iterator[Choice]:
        for place, (knob, step) in enumerate(zip(self._knobs, choice, strict=True)):
            if step < len(knob.steps):
                yield (*choice[:place], step + 1, *choice[place + 1 :])

    def _fewer_steps(self, choice: Choice) -> Iterator[Choice]:
        for place, step in enumerate(choice):
            yield from ((*choice[:place], fewer, *choice[place + 1 :]) for fewer in range(step))

    def _minimal(self, choice: Choice) -> Choice:
        while nearer := next(filter(self._works, sorted(self._fewer_steps(choice), key=self._cost)), None):
            choice = nearer
        return choice

    def _cost(self, choice: Choice) -> float:
        return sum(knob.cost * step for knob, step in zip(self._knobs, choice, strict=True))

    def _remedy(self, choice: Choice) -> Remedy:
        turned = (knob.steps[step - 1] for knob, step in zip(self._knobs, choice, strict=True) if step)
        return tuple(override for remedy in turned for override in remedy)

    def _excess(self, choice: Choice) -> float:
        """Return how many times the demands that do not fit would have to be halved."""
        if choice not in self._excesses:
            run = _apply(self._run, self._remedy(choice))
            has_engine = run.rollout.engine_gpus <= run.generating_gpus
            usage = self._describe(run) if has_engine else None
            loads = estimate(usage).loads.values() if usage else [math.inf]
            self._excesses[choice] = sum(math.log2(load) for load in loads if load > 1)
        return self._excesses[choice]

    def _works(self, choice: Choice) -> bool:
        if choice not in self._results:
            fits = self._excess(choice) == 0
            self._results[choice] = fits and self._accepts(_apply(self._run, self._remedy(choice)))
        return self._results[choice]


def _apply(run: Run, remedy: Remedy) -> Run:
    for key, value in remedy:
        if key.startswith("native."):
            _, backend, name = key.split(".", 2)
            own = {name: value for name, value in (run.native_args | {name: value}).items() if value is not None}
            run = run.model_copy(update={"native": run.native | {backend: own}})
        else:
            run = run.with_values({key: value})
    return run


def _knobs(run: Run, usage: Usage) -> Iterator[Knob]:
    own = {remedy[0][0]: remedy for remedy in usage.remedies}
    for key, (cost, values) in _common_knobs(run, usage).items():
        companions = own.pop(key, ())[1:]
        yield Knob(cost, [((key, value), *companions) for value in values])
    yield from (Knob(1.5, [remedy]) for remedy in own.values())


def _common_knobs(run: Run, usage: Usage) -> Mapping[str, tuple[float, Sequence[Any]]]:
    model, hardware, shape = run.model, run.hardware, usage.layout.shape
    parallel = model.parallel
    widest = max(hardware.gpus_per_node, _GPUS_PER_NODE)

    def doubled(size: int, most: int) -> list[int]:
        return [size * 2**times for times in range(1, 7) if size * 2**times <= most]

    def halved(size: int, least: int) -> list[int]:
        return sorted({max(size >> times, least) for times in range(1, 7) if size > least}, reverse=True)

    tokens = run.optim.micro_batch_tokens or usage.largest_pass.tokens // parallel.context
    samples, least_tokens = run.optim.micro_batch_size, -(-usage.sample_tokens // parallel.context)
    return {
        "model.recompute": (1, [] if model.recompute else [True]),
        "optim.micro_batch_size": (0.8, halved(samples or 1, 1)),
        "optim.micro_batch_tokens": (0.8, [] if samples else halved(tokens, least_tokens)),
        "rollout.engine_gpus": (1.1, doubled(run.rollout.engine_gpus, widest)),
        "rollout.engine_memory_fraction": (0.6, _other_fractions(usage)),
        "optim.offload": (2, [] if run.optim.offload else [True]),
        "model.parallel.expert": (1.2, doubled(parallel.expert, shape.experts or 1)),
        "model.parallel.tensor": (1.3, doubled(parallel.tensor, widest)),
        "model.parallel.pipeline": (2.2, [n for n in doubled(parallel.pipeline, 16) if shape.layers % n == 0]),
        "model.parallel.context": (2.1, doubled(parallel.context, widest)),
        "hardware.gpus_per_node": (5, doubled(hardware.gpus_per_node, widest)),
        "hardware.nodes": (6, doubled(hardware.nodes, 16 * hardware.nodes)),
    }


def _other_fractions(usage: Usage) -> list[float]:
    """Return larger memory fractions if the engine has too little, and else smaller ones, to help the trainer."""
    fraction, tenths = usage.engine.fraction, [count / 10 for count in range(1, 10)]
    if fraction is None:
        return []
    if estimate(usage).loads.get("engine", 0) > 1:
        return [other for other in tenths if other > fraction]
    return [other for other in reversed(tenths) if other < fraction]
