# @package _global_
# Nemotron 5 56B, a Mamba and attention hybrid, in FP8 on Megatron-RL.
# NVIDIA publishes a base model of this shape, for research: add model.path=nvidia/Nemotron-H-56B-Base-8K.
defaults:
  - override /backend: megatron
  - override /hardware: 2x8h100
  - override /env: dapo

model:
  name: nemotron5_56b
  parallel:
    tensor: 8
  architecture:
    family: nemotron_h
    layers: 118
    layer_pattern: M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-
    hidden_size: 8192
    ffn_hidden_size: 32768
    attention_heads: 64
    kv_heads: 8
    head_dim: 128
    mamba_state_dim: 256
    parameters: 56_324_350_464  # With a vocabulary of 131,072.

algorithm:
  prompts_per_step: 32
  group_size: 16
  minibatches: 1

rollout:
  temperature: 1.2
  max_prompt_tokens: null
  max_response_tokens: null
  max_total_tokens: 12000

optim:
  lr: 1.0e-6
  weight_decay: 0.1
  adam_beta2: 0.95
  micro_batch_size: 1

run:
  steps: 320
  eval_every: 20
  save_every: 2  # By arithmetic, a step on 16 H100s takes 17 minutes before any generation.
  exit_every: 16
  keep_every: 160

native:
  megatron:
    tokenizer-type: TikTokenizer
    tiktoken-pattern: v2
    init-method-std: 0.0099

    fp8-format: hybrid
    fp8-recipe: tensorwise
    fp8-amax-history-len: 1
    fp8-amax-compute-algo: max
    fp8-margin: 0
    first-last-layers-bf16: true
    attention-softmax-in-fp32: true
    no-masked-softmax-fusion: true

    overlap-grad-reduce: true
    overlap-param-gather: true
    inference-max-requests: 64  # The script's, which nothing reads. rlrun derives the engine's real limit.
    exit-duration-in-mins: 5750

    dist-ckpt-strictness: log_unexpected  # For FP8's state. A missing weight stops the run all the same.
    ckpt-fully-parallel-load: true
    ckpt-assume-constant-structure: true
    async-save: true
    use-persistent-ckpt-worker: true  # Megatron refuses async-save without it.

# The variables that Megatron-LM's launch script for this model reads. They apply under --from-env.
from_env:
  CHECKPOINT: model.megatron_checkpoint
  TOKENIZER_MODEL: model.tokenizer
  ENV_CONFIG: {key: native.megatron.langrl-env-config, read_as: env_file, envs: [dapo, gsm8k]}
  NODES_REQUIRED: hardware.nodes
  TP: model.parallel.tensor
  PP: model.parallel.pipeline
  GRPO_CLAMP_EPS_LOWER: algorithm.clamp_eps_lower
  GRPO_CLAMP_EPS_UPPER: algorithm.clamp_eps_upper
  GRPO_GROUP_SIZE: algorithm.group_size
  GRPO_PROMPTS_PER_STEP: algorithm.prompts_per_step
  GRPO_ITERATIONS: algorithm.passes
  GRPO_KL_BETA: algorithm.kl_beta
  TRAINING_BATCH_SIZE: {key: algorithm.minibatches, read_as: samples_per_update}
  MICRO_BATCH_SIZE: optim.micro_batch_size
  MAX_SEQ_LENGTH: rollout.max_total_tokens
  MAX_INFERENCE_BS: native.megatron.inference-dynamic-batching-max-requests
  ADAM_BETA2: optim.adam_beta2
  EXIT_INTERVAL: run.exit_every
  CHKPT_SAVE_INTERVAL: run.save_every
  BLEND_PATH: {read_as: nothing}  # The RL loop builds no data set.
