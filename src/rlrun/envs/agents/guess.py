"""A number from 1 to 7 is to be found in three guesses. Without the hints, no player wins more than 3 games in 7."""

from __future__ import annotations

import re


class Guess:
    """The game."""

    def reset(self, seed: int | str) -> str:
        self.secret = int(seed) % 7 + 1
        return "Guess my number: 1 2 3 4 5 6 7"

    def step(self, reply: str) -> tuple[str, float, bool]:
        guess = re.search(r"[1-7]", reply)
        if guess is None:
            return "number", 0, False
        if int(guess[0]) == self.secret:
            return "", 1, True
        return "higher" if int(guess[0]) < self.secret else "lower", 0, False
