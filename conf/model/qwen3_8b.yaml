# @package _global_
# Qwen3-8B.
defaults:
  - override /backend: verl
  - override /hardware: 1x8h100
  - override /env: gsm8k

model:
  name: qwen3_8b
  path: Qwen/Qwen3-8B
  architecture:
    family: qwen3
    layers: 36
    hidden_size: 4096
    ffn_hidden_size: 12288
    attention_heads: 32
    kv_heads: 8
    head_dim: 128
    vocab_size: 151936
    context_tokens: 40960
    norm_eps: 1.0e-6
    rope_base: 1_000_000
    parameters: 8_190_735_360

rollout:
  thinking: false  # Unless a response may have over 8,192 tokens: most thoughts would be cut off.
