# The weight of the KL in the loss, from none to 0.1, on three seeds.
grid:
  algorithm.kl_beta: [0, 0.001, 0.01, 0.1]
seeds: 3
fixed:
  algorithm.kl_estimator: k3  # In the loss, k1's gradient averages to 0, whatever its weight.
