# @package _global_
# Llama-3.1-70B-Instruct. The hub gates its weights.
defaults:
  - override /backend: verl
  - override /hardware: 8x8h100
  - override /env: gsm8k

model:
  name: llama3_1_70b
  path: meta-llama/Llama-3.1-70B-Instruct
  architecture:
    family: llama
    layers: 80
    hidden_size: 8192
    ffn_hidden_size: 28672
    attention_heads: 64
    kv_heads: 8
    head_dim: 128
    vocab_size: 128256
    context_tokens: 131072
    norm_eps: 1.0e-5
    rope_base: 500_000
    llama3_rope_factor: 8
    parameters: 70_553_706_496
