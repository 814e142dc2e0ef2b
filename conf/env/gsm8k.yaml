# @package _global_
# GSM8K through Megatron-RL's own agent, which gives a wrong but boxed answer 0.5.
native:
  megatron:
    langrl-env-config: examples/rl/environment_configs/gsm8k.yaml
