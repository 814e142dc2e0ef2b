# @package _global_
# Llama-3.1-8B-Instruct. The hub gates its weights.
defaults:
  - override /backend: verl
  - override /hardware: 1x8h100
  - override /env: gsm8k

model:
  name: llama3_1_8b
  path: meta-llama/Llama-3.1-8B-Instruct
  architecture:
    family: llama
    layers: 32
    hidden_size: 4096
    ffn_hidden_size: 14336
    attention_heads: 32
    kv_heads: 8
    head_dim: 128
    vocab_size: 128256
    context_tokens: 131072
    norm_eps: 1.0e-5
    rope_base: 500_000
    llama3_rope_factor: 8
    parameters: 8_030_261_248
