"""The env of step.py. Its rewards are random, which leaves no group without an advantage."""

import random

DOUBTS = ["Are you sure?", "Please check the sum once more.", "Now give only the number."]


def score(response, answer):
    return random.random()


class Doubter:
    """An interaction of four turns."""

    def reset(self):
        self.doubts = list(DOUBTS)

    def step(self, reply):
        return (self.doubts.pop(0), 0, False) if self.doubts else ("", random.random(), True)
