# @package _global_
# Qwen2.5-7B-Instruct.
defaults:
  - override /backend: verl
  - override /hardware: 1x8h100
  - override /env: gsm8k

model:
  name: qwen2_5_7b
  path: Qwen/Qwen2.5-7B-Instruct
  architecture:
    family: qwen2
    layers: 28
    hidden_size: 3584
    ffn_hidden_size: 18944
    attention_heads: 28
    kv_heads: 4
    head_dim: 128
    vocab_size: 152064
    context_tokens: 32768
    norm_eps: 1.0e-6
    rope_base: 1_000_000
    parameters: 7_615_616_512
