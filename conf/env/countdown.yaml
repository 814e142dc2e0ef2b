# @package _global_
# Reach a target with three or four numbers and + - * /. Built in.
env:
  train_data: countdown
  reward: countdown

algorithm:
  prompts_per_step: 64
  group_size: 8
  minibatches: 4

rollout:
  max_prompt_tokens: 256
  max_response_tokens: 1024

run:
  steps: 200
  eval_every: 20
  save_every: 20
