# @package _global_
# verl: main_ppo, with FSDP or Megatron. backend.version=0.4.1 speaks the older keys.
backend:
  name: verl
  version: "0.9.1"

model:
  recompute: true  # As verl does by default.
