# GSPO: one length-normalised ratio for each sample, in a narrow clamp.
#
# From arXiv 2507.18071, section 5.1, which cuts each rollout into four mini-batches and gives no KL term.
policy_loss: gspo
clamp_eps_lower: 3.0e-4
clamp_eps_upper: 4.0e-4
minibatches: 4
loss_aggregation: sequence_mean
kl_beta: 0.0
