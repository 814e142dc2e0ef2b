# @package _global_
# SmolLM2-135M-Instruct with LoRA: small enough for a laptop's CPU.
model:
  name: smollm2_135m
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 8

optim:
  lr: 3.0e-4
  adam_beta2: 0.99
