# Clamp eps, group size and KL beta together, on three seeds.
grid:
  algorithm.clamp_eps_upper: [0.2, 0.28]
  algorithm.group_size: [8, 16]
  algorithm.kl_beta: [0, 0.01]
seeds: 3
fixed:
  algorithm.minibatches: 4  # With one update a rollout the ratio is 1, and no clamp acts.
