# DAPO: a higher upper clamp, a token mean, dynamic sampling and an overlong penalty.
#
# From arXiv 2503.14476, section 4.1. Its buffer is 4,096 of 20,480 tokens. The batch is left to the env:
# the paper takes 512 prompts x 16 samples in 16 mini-batches.
clamp_eps_lower: 0.2
clamp_eps_upper: 0.28
loss_aggregation: token_mean
kl_beta: 0.0
dynamic_sampling: true
overlong_fraction: 0.2
overlong_penalty: 1.0
