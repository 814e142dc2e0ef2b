# @package _global_
# DAPO-Math-17k, evaluated on AIME 2024, and graded by math-verify.
#
# This is the data set, not the DAPO algorithm: it filters no groups and has no length penalty.
env:
  train_data: open-r1/DAPO-Math-17k-Processed:all:train
  eval_data: HuggingFaceH4/aime_2024:train
  prompt_template: "{prompt}\n\nThink step by step, and put the final answer in \\boxed{}."
  reward: math

# A framework's own grader takes over on Megatron-RL, and wherever a file is given, unless env.reward is given too.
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
  # AIME has 30 problems, so one sample of each moves the score in steps of 3 points. These are the DAPO paper's.
  eval_samples: 32
  eval_temperature: 1.0
  eval_top_p: 0.7

run:
  steps: 320
  eval_every: 20
  save_every: 20
