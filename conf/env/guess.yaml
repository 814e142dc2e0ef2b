# @package _global_
# Find a number from 1 to 7 in three guesses, from the hints "higher" and "lower". Built in; a random model learns it.
env:
  train_data: seeds
  interaction: guess

algorithm:
  prompts_per_step: 16
  group_size: 8
  minibatches: 2

rollout:
  max_turns: 3
  max_prompt_tokens: 128
  max_response_tokens: 8
  max_total_tokens: 256

run:
  steps: 150
  eval_every: 25
  save_every: 25
