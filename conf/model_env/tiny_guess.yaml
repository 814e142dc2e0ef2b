# @package _global_
# In their own order, 14 rows have each secret twice, so no step favours one first guess by chance.
env:
  shuffle: false

algorithm:
  prompts_per_step: 14
  passes: 4
  entropy_bonus: 0.03

rollout:
  max_response_tokens: 3
