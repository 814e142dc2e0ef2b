# REINFORCE++: one sample a prompt, against the mean of the whole rollout, with the KL in the reward.
#
# arXiv 2501.03262. A token's return is the reward less the KL from that token on.
baseline: batch_mean
normalize_by_std: true
group_size: 1
prompts_per_step: 256  # An env's own number counts on several samples a prompt.
kl_beta: 0.0
kl_reward_beta: 0.001
