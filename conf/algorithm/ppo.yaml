# PPO: one sample a prompt, against the value of a critic that the framework trains beside the policy.
#
# arXiv 1707.06347. The critic starts from the policy's weights. Its learning rate, its clamp and GAE's gamma and
# lambda are the framework's own, and are set with native keys.
baseline: critic
group_size: 1
prompts_per_step: 256  # An env's own number counts on several samples a prompt.
