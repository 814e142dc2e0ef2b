# The clamp: tight, usual, DAPO's higher top, and loose, on three seeds.
paired:
  algorithm.clamp_eps_lower: [0.1, 0.2, 0.2, 0.4]
  algorithm.clamp_eps_upper: [0.1, 0.2, 0.28, 0.4]
seeds: 3
fixed:
  algorithm.minibatches: 4  # With one update a rollout the ratio is 1, and no clamp acts.
