# @package _global_
# Qwen2.5-32B-Instruct.
defaults:
  - override /backend: verl
  - override /hardware: 4x8h100
  - override /env: gsm8k

model:
  name: qwen2_5_32b
  path: Qwen/Qwen2.5-32B-Instruct
  architecture:
    family: qwen2
    layers: 64
    hidden_size: 5120
    ffn_hidden_size: 27648
    attention_heads: 40
    kv_heads: 8
    head_dim: 128
    vocab_size: 152064
    context_tokens: 32768
    norm_eps: 1.0e-6  # The Instruct model's; slime's script has another.
    rope_base: 1_000_000
    parameters: 32_763_876_352
