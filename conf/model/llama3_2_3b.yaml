# @package _global_
# Llama-3.2-3B-Instruct. The hub gates its weights.
defaults:
  - override /backend: verl
  - override /hardware: 1x8h100
  - override /env: gsm8k

model:
  name: llama3_2_3b
  path: meta-llama/Llama-3.2-3B-Instruct
  architecture:
    family: llama
    layers: 28
    hidden_size: 3072
    ffn_hidden_size: 8192
    attention_heads: 24
    kv_heads: 8
    head_dim: 128
    tied_embeddings: true
    vocab_size: 128256
    context_tokens: 131072
    norm_eps: 1.0e-5
    rope_base: 500_000
    llama3_rope_factor: 32
    parameters: 3_212_749_824
