# @package _global_
# Llama-3.2-1B-Instruct. The hub gates its weights.
defaults:
  - override /backend: verl
  - override /hardware: 1x1h100
  - override /env: gsm8k

model:
  name: llama3_2_1b
  path: meta-llama/Llama-3.2-1B-Instruct
  architecture:
    family: llama
    layers: 16
    hidden_size: 2048
    ffn_hidden_size: 8192
    attention_heads: 32
    kv_heads: 8
    head_dim: 64
    tied_embeddings: true
    vocab_size: 128256
    context_tokens: 131072
    norm_eps: 1.0e-5
    rope_base: 500_000
    llama3_rope_factor: 32
    parameters: 1_235_814_400
