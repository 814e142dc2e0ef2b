# @package _global_
# DAPO-Math-17k, evaluated on AIME 2024, with each framework's own grader.
#
# This is the data set, not the DAPO algorithm: it filters no groups and has no length penalty.
# verl picks its grader by each row's data_source.
native:
  megatron:
    langrl-env-config: examples/rl/environment_configs/dapo.yaml
  skyrl:
    environment.env_class: aime
  slime:
    rm-type: dapo
    reward-key: score  # That grader returns a dict.

algorithm:
  prompts_per_step: 64
  group_size: 16
  minibatches: 4

rollout:
  max_prompt_tokens: 2048
  max_response_tokens: 8192

run:
  steps: 320
  eval_every: 20
  save_every: 20
