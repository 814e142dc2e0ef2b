# @package _global_
# Any Hugging Face causal model, with LoRA: add model.path=FOLDER_OR_HUB_NAME.
model:
  name: hf
  path: ???
  lora:
    rank: 8

optim:
  lr: 1.0e-4
  adam_beta2: 0.99
