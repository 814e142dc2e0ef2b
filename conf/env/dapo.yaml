# @package _global_
# DAPO-Math-17k, evaluated on AIME 2024, through Megatron-RL's own agents.
#
# This is the data set, not the DAPO algorithm: it filters no groups and has no length penalty.
native:
  megatron:
    langrl-env-config: examples/rl/environment_configs/dapo.yaml
