# @package _global_
# Qwen3-4B.
defaults:
  - override /backend: verl
  - override /hardware: 1x8h100
  - override /env: gsm8k

model:
  name: qwen3_4b
  path: Qwen/Qwen3-4B
  architecture:
    family: qwen3
    layers: 36
    hidden_size: 2560
    ffn_hidden_size: 9728
    attention_heads: 32
    kv_heads: 8
    head_dim: 128
    tied_embeddings: true
    vocab_size: 151936
    context_tokens: 40960
    norm_eps: 1.0e-6
    rope_base: 1_000_000
    parameters: 4_022_468_096

rollout:
  thinking: false  # Unless a response may have over 8,192 tokens: most thoughts would be cut off.
