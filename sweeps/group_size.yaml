# Samples for each prompt, from 4 to 32, on three seeds.
#
# The prompts and the updates of a rollout stay the same, so a larger group also costs more.
grid:
  algorithm.group_size: [4, 8, 16, 32]
seeds: 3
