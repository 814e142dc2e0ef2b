"""What a halving would have picked, beside the best setting of a full sweep, and for what share of its steps.

python benchmarks/halving.py simulated
python benchmarks/halving.py real FOLDER    trains the full sweep there, unless it has; about 8 minutes of one core
"""

import math
import random
import statistics
import sys
from pathlib import Path

from rlrun.launch.halving import Score, best_first, score_at
from rlrun.plan.halving import first_round, rounds_of
from rlrun.plan.planner import Request, make_plan
from rlrun.report.stats import difference
from rlrun.runtime.limits import Halving
from rlrun.runtime.metrics import read_rows
from rlrun.runtime.state import State, write_state
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import freeze

SWEEP = (
    *("sweep=grpo_grid", "model=tiny", "run.steps=27", "run.eval_every=3", "algorithm.clamp_eps_upper=0.1,0.2,0.4"),
    *("algorithm.group_size=2,4,8", "algorithm.kl_beta=0,0.1,2"),
)
SETTINGS, SEEDS, STEPS, FACTOR, NOISE, TRIALS = 27, 3, 270, 3, 0.03, 2_000


def pick(halving, scores):
    """Return the index of the best finalist. `scores(index, step)` gives a setting's, one for each seed."""
    alive = list(range(len(halving.settings)))
    for step, kept in zip(halving.rounds, [*halving.sizes[1:], 1], strict=True):
        alive = sorted(alive[place] for place in best_first([scores(index, step) for index in alive])[:kept])
    return alive[0]


def real(root):
    from rlrun.embedded.trainer import Trainer

    overrides = [*SWEEP, f"run.root={root}"]
    runs = make_plan(Request(overrides=overrides)).runs
    for run in runs:  # In one process, since importing torch takes longer than a run.
        if freeze(run.job, fresh=False) == "ready":
            Trainer(RunFolder(run.job.directory)).train()
            write_state(run.job.directory, State("done", attempt=1))
    names = {str(run.job.directory): run.job.name.rpartition("-seed")[0] for run in runs}
    for factor in (3, 2):
        halving = make_plan(Request(overrides=[*overrides, f"sweep.halving={factor}"])).limits.halving
        rows = [[read_rows(Path(run)) for run in setting] for setting in halving.settings]
        ends = [[own[-1]["eval_reward"] for own in setting] for setting in rows]
        ranking = sorted(range(len(ends)), key=lambda index: -sum(ends[index]))
        picked = pick(halving, lambda index, step, rows=rows: [score_at(own, step) for own in rows[index]])
        gap = difference(ends[ranking[0]], ends[picked])
        print(f"sweep.halving={factor}: {halving.sizes} settings to steps {halving.rounds}; {share(halving):.0%}")
        for label, index in (("best", ranking[0]), ("picked", picked), ("worst", ranking[-1])):
            mean = statistics.fmean(ends[index])
            print(f"  {label:7}#{ranking.index(index) + 1:<3}{mean:.3f}  {names[halving.settings[index][0]]}")
        print(f"  behind the best by {gap.mean:.3f} ± {gap.margin or 0:.3f}")


def share(halving):
    return halving.steps_after(0) / halving.rounds[-1]


def curves(draw, kind):
    """Return each setting's ceiling, and the step at which it is half-way there."""
    ceilings = [draw.uniform(0.4, 0.8) for _ in range(SETTINGS)]
    halfway = {
        "never cross": lambda _: 30,
        "cross at random": lambda _: 30 * math.exp(draw.gauss(0, 0.5)),
        "the higher, the slower": lambda ceiling: 15 * 6 ** ((ceiling - 0.4) / 0.4),
    }[kind]
    return [(ceiling, halfway(ceiling)) for ceiling in ceilings]


def regrets(draw, kind, halving):
    """Return how far the halving's pick, and the full sweep's, end below the truly best setting."""
    settings = curves(draw, kind)
    luck = [[draw.gauss(0, NOISE) for _ in range(SEEDS)] for _ in settings]

    def truth(index, step):
        ceiling, halfway = settings[index]
        return ceiling / (1 + (halfway / step) ** 2)

    def scores(index, step):  # Half of a run's noise stays with it.
        return [Score(truth(index, step) + (own + draw.gauss(0, NOISE)) / math.sqrt(2)) for own in luck[index]]

    best = max(truth(index, STEPS) for index in range(SETTINGS))
    full = best_first([scores(index, STEPS) for index in range(SETTINGS)])[0]
    return [best - truth(index, STEPS) for index in (pick(halving, scores), full)]


def simulated():
    draw, usual = random.Random(0), first_round(SETTINGS, FACTOR, STEPS)
    print("curves                  first round  steps  within noise  mean loss  (full sweep)")
    for kind in ("never cross", "cross at random", "the higher, the slower"):
        for first in (usual, usual * FACTOR):
            halving = Halving(FACTOR, rounds_of(SETTINGS, FACTOR, first, STEPS), [[]] * SETTINGS)
            halved, full = zip(*(regrets(draw, kind, halving) for _ in range(TRIALS)), strict=True)
            near = [statistics.fmean(loss <= NOISE for loss in losses) for losses in (halved, full)]
            means = [statistics.fmean(losses) for losses in (halved, full)]
            figures = f"{share(halving):5.0%}  {near[0]:12.0%}  {means[0]:9.3f}  ({near[1]:.0%}, {means[1]:.3f})"
            print(f"{kind:24}{first:11}  {figures}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["simulated"]:
            simulated()
        case ["real", folder]:
            real(folder)
        case _:
            sys.exit(__doc__)
