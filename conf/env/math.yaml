# @package _global_
# MATH's competition problems, evaluated on MATH-500, and graded by math-verify.
env:
  train_data: DigitalLearningGmbH/MATH-lighteval:default:train
  eval_data: HuggingFaceH4/MATH-500:test
  prompt_template: "{prompt}\n\nThink step by step, and put the final answer in \\boxed{}."
  reward: math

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
