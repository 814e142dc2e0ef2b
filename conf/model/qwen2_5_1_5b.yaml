# @package _global_
# Qwen2.5-1.5B-Instruct.
defaults:
  - override /backend: verl
  - override /hardware: 1x1h100
  - override /env: gsm8k

model:
  name: qwen2_5_1_5b
  path: Qwen/Qwen2.5-1.5B-Instruct
  architecture:
    family: qwen2
    layers: 28
    hidden_size: 1536
    ffn_hidden_size: 8960
    attention_heads: 12
    kv_heads: 2
    head_dim: 128
    tied_embeddings: true
    vocab_size: 151936
    context_tokens: 32768
    norm_eps: 1.0e-6
    rope_base: 1_000_000  # The Instruct model's; slime's script has another.
    parameters: 1_543_714_304
