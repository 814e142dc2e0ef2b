# @package _global_
# A random two-layer Llama, made on the spot: no download.
defaults:
  - override /env: copy

model:
  name: tiny
  from_scratch: true
  architecture:
    family: llama
    layers: 2
    hidden_size: 64
    ffn_hidden_size: 128
    attention_heads: 4
    kv_heads: 4
    head_dim: 16

optim:
  lr: 1.0e-3
  adam_beta2: 0.99
