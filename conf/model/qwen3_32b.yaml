# @package _global_
# Qwen3-32B.
defaults:
  - override /backend: verl
  - override /hardware: 4x8h100
  - override /env: gsm8k

model:
  name: qwen3_32b
  path: Qwen/Qwen3-32B
  architecture:
    family: qwen3
    layers: 64
    hidden_size: 5120
    ffn_hidden_size: 25600
    attention_heads: 64
    kv_heads: 8
    head_dim: 128
    vocab_size: 151936
    context_tokens: 40960
    norm_eps: 1.0e-6
    rope_base: 1_000_000
    parameters: 32_762_123_264

rollout:
  thinking: false  # Unless a response may have over 8,192 tokens: most thoughts would be cut off.
