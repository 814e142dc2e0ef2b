# @package _global_
defaults:
  - override /model: tiny
  - override /env: custom
model:
  architecture: {layers: 1, hidden_size: 8, ffn_hidden_size: 8, attention_heads: 1, kv_heads: 1, head_dim: 8}
env:
  train_data: sums.csv
rollout:
  max_response_tokens: 1
run: {steps: 4, save_every: 2, eval_every: 2, keep_checkpoints: 1}
