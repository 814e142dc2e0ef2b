# @package _global_
# Your own files and native keys: env.train_data=FILE, or native.megatron.langrl-env-config=FILE.
env:
  name: native

algorithm:
  prompts_per_step: 64
  group_size: 8
  minibatches: 4

rollout:
  max_prompt_tokens: 1024
  max_response_tokens: 2048

run:
  steps: 100
  eval_every: 20
  save_every: 20
