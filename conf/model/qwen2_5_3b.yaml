# @package _global_
# Qwen2.5-3B-Instruct.
defaults:
  - override /backend: verl
  - override /hardware: 1x8h100
  - override /env: gsm8k

model:
  name: qwen2_5_3b
  path: Qwen/Qwen2.5-3B-Instruct
  architecture:
    family: qwen2
    layers: 36
    hidden_size: 2048
    ffn_hidden_size: 11008
    attention_heads: 16
    kv_heads: 2
    head_dim: 128
    tied_embeddings: true
    vocab_size: 151936
    context_tokens: 32768
    norm_eps: 1.0e-6
    rope_base: 1_000_000
    parameters: 3_085_938_688
