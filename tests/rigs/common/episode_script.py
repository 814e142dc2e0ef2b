"""Puts scripted turns in place of the engine's, which is still asked. They follow from a row and its count so far."""

import collections
import itertools
import random

END, DIGITS = 1, range(6, 16)


def scripted(play):
    counts = collections.defaultdict(itertools.count)

    def play_scripted(episode, generate, pool, row):
        rng = random.Random(f"{row['secret']} {next(counts[row['secret']])}")

        async def take_turn(tokens, limit):
            turn = [*rng.choices(DIGITS, k=rng.choice([0, 1, 1, 1, 2, 2, 3, 4])), END][:limit]
            return (await generate(tokens, limit))._replace(tokens=turn, log_probs=[0.0] * len(turn))

        return play(episode, take_turn, pool, row)

    return play_scripted


if __name__ == "episode_script":  # In a framework's process.
    from patching import after

    @after("rlrun_reward.episode")
    def play_from_the_script(module):
        module.Episode.play = scripted(module.Episode.play)
