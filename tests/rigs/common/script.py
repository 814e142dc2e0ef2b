"""The responses that every trainer is given in place of its sampler's, while RIG_SCRIPTED holds a seed."""

import os
import random

IS_ON = "RIG_SCRIPTED" in os.environ
HAS_EPISODES = "RIG_EPISODES" in os.environ
END, DIGITS, LIMIT = 1, range(6, 16), 8


def response(position):
    """The tokens of a run's training sample, counted from 0. Some end by themselves, and some at the limit."""
    if period := os.environ.get("RIG_PERIOD"):  # After a resume, most trainers' stand-ins count from 0 again.
        position %= int(period)
    rng = random.Random(f"{os.environ['RIG_SCRIPTED']} {position}")
    return [*rng.choices(DIGITS, k=rng.randint(1, LIMIT + 1)), END][:LIMIT]
