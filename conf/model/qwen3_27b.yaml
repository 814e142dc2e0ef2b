# @package _global_
# Qwen's 27B hybrid of gated attention and Gated DeltaNet, the coding agent's model: add model.path=FOLDER.
defaults:
  - override /backend: verl
  - override /hardware: 4x8h100
  - override /env: gsm8k

model:
  name: qwen3_27b
  path: null
  architecture:
    family: qwen3_5
    layers: 64
    hidden_size: 5120
    ffn_hidden_size: 17408
    attention_heads: 24
    kv_heads: 4
    head_dim: 256
    vocab_size: 248320
    context_tokens: 262144
    norm_eps: 1.0e-6
    rope_base: 10_000_000
    rope_fraction: 0.25
    parameters: 26_895_998_464  # Of the language model alone.

rollout:
  thinking: false  # Unless a response may have over 8,192 tokens: most thoughts would be cut off.
