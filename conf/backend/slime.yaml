# @package _global_
# slime: train.py of a checkout, with Megatron and SGLang.
backend:
  name: slime
  version: "0.3.1"
