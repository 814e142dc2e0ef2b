# RLOO: REINFORCE on whole responses, against the mean of the other samples, with the KL in the reward.
#
# arXiv 2402.14740, at second hand: the numbers are those of TRL's paper index. The method has no clamp, so
# this takes one update a rollout, where the ratio is 1; the index lists two.
baseline: leave_one_out
normalize_by_std: false
group_size: 4
minibatches: 1
passes: 1
loss_aggregation: constant
loss_divisor: 1
kl_beta: 0.0
kl_reward_beta: 0.03
