# @package _global_
# Qwen3-14B.
defaults:
  - override /backend: verl
  - override /hardware: 1x8h100
  - override /env: gsm8k

model:
  name: qwen3_14b
  path: Qwen/Qwen3-14B
  architecture:
    family: qwen3
    layers: 40
    hidden_size: 5120
    ffn_hidden_size: 17408
    attention_heads: 40
    kv_heads: 8
    head_dim: 128
    vocab_size: 151936
    context_tokens: 40960
    norm_eps: 1.0e-6
    rope_base: 1_000_000
    parameters: 14_768_307_200

rollout:
  thinking: false  # Unless a response may have over 8,192 tokens: most thoughts would be cut off.
