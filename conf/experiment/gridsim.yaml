# @package _global_
# GridSim on SkyRL: LoRA on a fine-tuned Qwen3-4B, up to four turns with AgentEnv's tools, on one L40S.
#
# The site file gives models.qwen3_4b_gridsim_sft.path and backends.skyrl.data.gridsim.
defaults:
  - override /model: qwen3_4b
  - override /env: native
  - override /backend: skyrl
  - override /hardware: 1x1l40s

backend:
  entrypoint: agent_env.training.skyrl.train

env:
  name: gridsim

model:
  name: qwen3_4b_gridsim_sft
  path: null
  recompute: true  # SkyRL's default.
  lora:
    rank: 32
    alpha: 64

algorithm:
  prompts_per_step: 4
  group_size: 8
  minibatches: 1

rollout:
  temperature: 1.1
  eval_temperature: 1.1
  max_turns: 4
  max_prompt_tokens: 3072
  max_response_tokens: 1024
  max_total_tokens: 9216  # The last turn may start at 8,192.
  engine_memory_fraction: 0.5

optim:
  lr: 2.0e-5
  schedule: cosine
  warmup_steps: 3
  weight_decay: 0.01  # SkyRL's default.
  micro_batch_size: 4

run:
  steps: 40
  seed: 42  # SkyRL's default.
  eval_every: 20
  save_every: null
  keep_checkpoints: null

native:
  skyrl:
    environment.env_class: agentenv
    environment.skyrl_gym.max_env_workers: 64
    data.dataloader.num_workers: 0
    generator.batched: false
    generator.chat_template_kwargs.enable_thinking: false
    generator.inference_engine.run_engines_locally: true
    generator.inference_engine.weight_sync_backend: nccl
    trainer.eval_batch_size: 200
    trainer.project_name: agentenv
