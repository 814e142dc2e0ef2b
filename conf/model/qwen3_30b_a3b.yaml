# @package _global_
# Qwen3-30B-A3B, a mixture of 128 experts.
defaults:
  - override /backend: verl
  - override /hardware: 4x8h100
  - override /env: gsm8k

model:
  name: qwen3_30b_a3b
  path: Qwen/Qwen3-30B-A3B
  architecture:
    family: qwen3_moe
    layers: 48
    hidden_size: 2048
    ffn_hidden_size: 6144
    attention_heads: 32
    kv_heads: 4
    head_dim: 128
    vocab_size: 151936
    context_tokens: 40960
    norm_eps: 1.0e-6
    rope_base: 1_000_000
    experts: 128
    experts_per_token: 8
    expert_ffn_hidden_size: 768
    parameters: 30_532_122_624

rollout:
  thinking: false  # Unless a response may have over 8,192 tokens: most thoughts would be cut off.
