# @package _global_
# Products of large numbers, with a calculator to call. Built in; the model's chat template must take tools.
env:
  train_data: sums
  tools: [calculator]
  reward: math

algorithm:
  prompts_per_step: 16
  group_size: 8
  minibatches: 2

rollout:
  max_turns: 4
  max_prompt_tokens: 512
  max_response_tokens: 256

run:
  steps: 100
  eval_every: 20
  save_every: 20
