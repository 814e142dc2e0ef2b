# Dr. GRPO: no division by the group's spread, nor by a response's own length.
#
# From arXiv 2503.20783, table 6, and its code (sail-sg/understand-r1-zero), which divides by the response
# limit. The batch is left to the env: that code takes 128 prompts x 8 samples.
clamp_eps_lower: 0.2
clamp_eps_upper: 0.2
normalize_by_std: false
loss_aggregation: constant
loss_divisor: ${rollout.max_response_tokens}
kl_beta: 0.0
