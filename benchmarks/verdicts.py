"""How often a report names a winner: where no setting is truly ahead, and where one is, by some standard deviations.

python benchmarks/verdicts.py
"""

import math
import random
import statistics

from rlrun.plan.halving import first_round, rounds_of
from rlrun.report.variants import Variant
from rlrun.report.verdict import judge
from rlrun.runtime.limits import Halving

TRIALS = 4_000
LEADS = (2, 3, 5, 10)
SIZES = ((2, 2), (2, 3), (2, 5), (4, 3), (8, 2), (8, 3), (8, 5))
TIES = {
    "equal spreads": lambda draw, index: draw.gauss(0, 1),
    "every other 3 times as noisy": lambda draw, index: draw.gauss(0, 3 if index % 2 else 1),
    "one 3 times as noisy": lambda draw, index: draw.gauss(0, 1 if index else 3),
    "one 10 times as noisy": lambda draw, index: draw.gauss(0, 1 if index else 10),
    "a fifth of runs collapse": lambda draw, index: draw.gauss(0, 1) - 20 * (draw.random() < 0.2),
    "half of runs collapse": lambda draw, index: draw.gauss(0, 1) - 20 * (draw.random() < 0.5),
    "two tie far ahead": lambda draw, index: draw.gauss(20 * (index < 2), 1),
    "two tie ahead, twice as noisy": lambda draw, index: draw.gauss(3, 2) if index < 2 else draw.gauss(0, 1),
    "two tie ahead, one 3 times as noisy": lambda draw, index: draw.gauss(4 * (index < 2), 1 if index else 3),
}
"""A run's score, by its setting's index. In each, the best setting has an equal."""


def outcome(score, settings, seeds):
    scores = [[score(index) for _ in range(seeds)] for index in range(settings)]
    return judge([Variant({}, [], dict(enumerate(own))) for own in sorted(scores, key=sum, reverse=True)]).outcome


def outcome_after_halving(draw, truths, lasting, seeds=3):
    """`lasting` is the share of a run's variance that stays with it from round to round."""
    first = first_round(len(truths), 3, 270)
    halving = Halving(3, rounds_of(len(truths), 3, first, 270), [[]] * len(truths))
    luck = [[draw.gauss(true, math.sqrt(lasting)) for _ in range(seeds)] for true in truths]
    alive, earlier, dropped = list(range(len(truths))), [{} for _ in truths], []
    for step, kept in zip(halving.rounds, [*halving.sizes[1:], len(truths)], strict=True):
        for index in alive:
            earlier[index][step] = dict(enumerate(draw.gauss(own, math.sqrt(1 - lasting)) for own in luck[index]))
        alive.sort(key=lambda index, step=step: -sum(earlier[index][step].values()))
        dropped[:0] = [Variant({}, [], {}, earlier=earlier[index], dropped_at=step) for index in alive[kept:]]
        alive = alive[:kept]
    finalists = [Variant({}, [], earlier[index].pop(halving.rounds[-1]), earlier=earlier[index]) for index in alive]
    return judge([*finalists, *dropped]).outcome


def rate(trial):
    return statistics.fmean(trial() == "winner" for _ in range(TRIALS))


def print_row(label, cells):
    print(f"{label:45}", *(f"{cell:>7}" if isinstance(cell, str) else f"{cell:7.1%}" for cell in cells), flush=True)


def main():
    draw = random.Random(0)

    def winners(score):
        return [rate(lambda size=size: outcome(score, *size)) for size in SIZES]

    print_row("settings x seeds", [f"{settings} x {seeds}" for settings, seeds in SIZES])
    for name, score in TIES.items():
        print_row(f"tie: {name}", winners(lambda index, score=score: score(draw, index)))
    for lead in LEADS:
        print_row(f"lead of {lead}", winners(lambda index, lead=lead: draw.gauss(0 if index else lead, 1)))
    print_row("after a halving of 27 x 3", ["winner", "or best finalist"])
    for name, ahead in {"all equal": [], "two tie ahead by 5": [5, 5], "lead of 3": [3], "lead of 5": [5]}.items():
        for lasting in (0.5, 0.9):
            truths = ahead + [0] * (27 - len(ahead))
            found = [outcome_after_halving(draw, truths, lasting) for _ in range(TRIALS)]
            named = found.count("winner"), found.count("winner") + found.count("best_finalist")
            print_row(f"{name}; {lasting:.0%} of the noise lasts", [number / TRIALS for number in named])


if __name__ == "__main__":
    main()
