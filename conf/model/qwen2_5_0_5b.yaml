# @package _global_
# Qwen2.5-0.5B-Instruct.
defaults:
  - override /backend: verl
  - override /hardware: 1x1h100
  - override /env: gsm8k

model:
  name: qwen2_5_0_5b
  path: Qwen/Qwen2.5-0.5B-Instruct
  architecture:
    family: qwen2
    layers: 24
    hidden_size: 896
    ffn_hidden_size: 4864
    attention_heads: 14
    kv_heads: 2
    head_dim: 64
    tied_embeddings: true
    vocab_size: 151936
    context_tokens: 32768
    norm_eps: 1.0e-6
    rope_base: 1_000_000
    parameters: 494_032_768
