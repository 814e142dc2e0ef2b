# @package _global_
# "3 7 1 =" is answered by its first digit. Built in; a random model learns it in seconds.
env:
  train_data: copy
  reward: exact_match

algorithm:
  prompts_per_step: 16
  group_size: 8
  minibatches: 2

rollout:
  max_response_tokens: 1

run:
  steps: 100
  eval_every: 20
  save_every: 20
