# GRPO: group-normalised advantages and a clamped ratio, at the model's and the env's settings.
#
# An algorithm's file beats the model and the env, so this one sets nothing. The defaults are the usual
# eps of 0.2, a token mean and no KL. The paper (arXiv 2402.03300) states no eps, and has
# algorithm.kl_beta=0.04, algorithm.loss_aggregation=sequence_mean and groups of 64.
name: grpo
