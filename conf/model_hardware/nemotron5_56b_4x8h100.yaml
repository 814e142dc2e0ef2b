# @package _global_
# Weights, gradients and Adam take 59 GiB a GPU here, which still leaves too little for activations.
defaults:
  - nemotron5_56b_2x8h100
