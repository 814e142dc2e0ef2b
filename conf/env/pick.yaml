# @package _global_
# "Which food: blue, salad, truck?" Built in; a small chat model learns it in a minute or two.
env:
  train_data: pick
  reward: exact_match

algorithm:
  prompts_per_step: 8
  group_size: 16
  minibatches: 2

rollout:
  max_response_tokens: 3

run:
  steps: 24
  eval_every: 8
  save_every: 8
