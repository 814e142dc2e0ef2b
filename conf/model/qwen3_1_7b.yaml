# @package _global_
# Qwen3-1.7B.
defaults:
  - override /backend: verl
  - override /hardware: 1x1h100
  - override /env: gsm8k

model:
  name: qwen3_1_7b
  path: Qwen/Qwen3-1.7B
  architecture:
    family: qwen3
    layers: 28
    hidden_size: 2048
    ffn_hidden_size: 6144
    attention_heads: 16
    kv_heads: 8
    head_dim: 128
    tied_embeddings: true
    vocab_size: 151936
    context_tokens: 40960
    norm_eps: 1.0e-6
    rope_base: 1_000_000
    parameters: 1_720_574_976

rollout:
  thinking: false  # Unless a response may have over 8,192 tokens: most thoughts would be cut off.
