"""How often a report names a winner, when one setting is truly ahead by some standard deviations of a seed's noise.

python benchmarks/verdicts.py
"""

import random

from rlrun.report.variants import Variant, judge

TRIALS = 4_000
LEADS = (0, 2, 3, 5, 10)


def has_winner(draw, variants, seeds, lead):
    scores = [[draw.gauss(true, 1) for _ in range(seeds)] for true in [lead] + [0] * (variants - 1)]
    ranked = [Variant({}, [], dict(enumerate(own))) for own in sorted(scores, key=sum, reverse=True)]
    return judge(ranked).outcome == "winner"


if __name__ == "__main__":
    draw = random.Random(0)
    print("settings  seeds", *(f"lead {lead:<2}" for lead in LEADS), sep="  ")
    for variants in (2, 8):
        for seeds in (2, 3, 5):
            wins = [sum(has_winner(draw, variants, seeds, lead) for _ in range(TRIALS)) for lead in LEADS]
            print(f"{variants:8}  {seeds:5}", *(f"{number / TRIALS:7.1%}" for number in wins), sep="  ")
