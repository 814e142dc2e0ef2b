# @package _global_
# Qwen3-4B.
defaults:
  - override /backend: verl
  - override /hardware: 1x8h100
  - override /env: gsm8k

model:
  name: qwen3_4b
  path: Qwen/Qwen3-4B
