# @package _global_
# Qwen3-8B.
defaults:
  - override /backend: verl
  - override /hardware: 1x8h100
  - override /env: gsm8k

model:
  name: qwen3_8b
  path: Qwen/Qwen3-8B
