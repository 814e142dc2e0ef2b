# @package _global_
algorithm:
  clamp_eps_upper: 0.28
  prompts_per_step: 64

native:
  megatron:
    inference-max-requests: 32
