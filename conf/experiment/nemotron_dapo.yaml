# @package _global_
# Nemotron 5 56B on DAPO-Math-17k with Megatron-RL: Megatron-LM's launch script, corrected.
defaults:
  - override /model: nemotron5_56b
  - override /env: dapo
  - override /hardware: 2x8h100
