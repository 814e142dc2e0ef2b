# @package _global_
# Your own data and reward, on any backend: env.train_data=FILE env.reward=FILE.py:FUNCTION.
env:
  train_data: ???
  reward: ???

algorithm:
  prompts_per_step: 8
  group_size: 8
  minibatches: 2

rollout:
  max_prompt_tokens: 1024
  max_response_tokens: 512

run:
  steps: 100
  eval_every: 20
  save_every: 20
