# CISPO: the clamped ratio is only a weight, so every token keeps its gradient.
#
# From arXiv 2506.13585, section 3.1: no lower bound, a token mean and no KL. It states no upper bound, and
# implementations range from 1.2 to 6; this is SkyRL's 5. The paper also uses DAPO's dynamic sampling and
# length penalty, and 16 updates a rollout, which are left to you.
policy_loss: cispo
clamp_eps_lower: 1.0
clamp_eps_upper: 4.0
loss_aggregation: token_mean
kl_beta: 0.0
