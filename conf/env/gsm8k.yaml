# @package _global_
# GSM8K's school word problems, graded by math-verify.
env:
  train_data: openai/gsm8k:main:train
  eval_data: openai/gsm8k:main:test
  prompt_template: "{prompt}\n\nThink step by step, and put the final answer in \\boxed{}."
  reward: math

# A framework's own grader takes over on Megatron-RL, and wherever a file is given, unless env.reward is given too.
# Megatron-RL's gives a wrong but boxed answer 0.5. verl picks its grader by each row's data_source.
native:
  megatron:
    langrl-env-config: examples/rl/environment_configs/gsm8k.yaml
  skyrl:
    environment.env_class: gsm8k
  slime:
    rm-type: math

algorithm:
  prompts_per_step: 64
  group_size: 8
  minibatches: 4

rollout:
  max_prompt_tokens: 512
  max_response_tokens: 1024

run:
  steps: 100
  eval_every: 20
  save_every: 20
