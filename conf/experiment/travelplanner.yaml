# @package _global_
# Qwen3-8B plans trips, with GRPO on a fork of verl 0.4.1.
#
# The data files are backends.verl.data.travelplanner in the site file.
defaults:
  - override /model: qwen3_8b
  - override /backend: verl
  - override /env: native
  - override /hardware: 2x8h100

site:
  travelplanner_code: ???  # A clone of the TravelPlanner benchmark, for the fork to import.
  hf_endpoint: ???  # A mirror of the Hugging Face hub, or https://huggingface.co.

backend:
  version: "0.4.1"
  entrypoint: verl.trainer.main_ppo_travelplanner
  variables:
    PYTHONPATH: ${site.travelplanner_code}:${oc.env:PYTHONPATH,""}
    HF_ENDPOINT: ${site.hf_endpoint}

env:
  name: travelplanner
  shuffle: false

model:
  recompute: true

algorithm:
  prompts_per_step: 64
  group_size: 8
  minibatches: 1
  kl_beta: 0.001
  kl_estimator: k3
  dual_clip: 3.0  # verl's default.

rollout:
  temperature: 0.6
  max_prompt_tokens: 16384
  max_response_tokens: 8192
  engine: vllm
  engine_gpus: 1
  engine_memory_fraction: 0.6

optim:
  lr: 1.0e-6
  weight_decay: 0.01  # verl's default.
  micro_batch_tokens: 32768

run:
  epochs: 300
  eval_every: 10
  save_every: 25
  keep_checkpoints: null

native:
  verl:
    # Only the fork reads these.
    data.prompt_key_incomplete: prompt_without_constraint
    actor_rollout_ref.actor.kl_reward_loss_coef: 0.001
    reward_model.type: travelplanner

    # The script does not turn do_sample on, so verl 0.4.1 evaluates greedily in spite of this.
    actor_rollout_ref.rollout.val_kwargs.temperature: 0.6

    data.truncation: error
    data.val_batch_size: 512
    actor_rollout_ref.actor.fsdp_config.param_offload: false
    actor_rollout_ref.ref.fsdp_config.param_offload: true
    actor_rollout_ref.rollout.max_num_batched_tokens: 32768
    trainer.project_name: travelplanner
    trainer.experiment_name: travelplanner-qwen3-8b-8k-mix
