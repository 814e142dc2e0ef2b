# @package _global_
# Weights, gradients and Adam alone take 79 of a GPU's 80 GiB here, and activations about 26 more.
model:
  recompute: true

optim:
  offload: true

native:
  megatron:
    # Megatron refuses full recomputation with local CUDA graphs.
    cuda-graph-impl: null
    rl-persist-cuda-graphs: null
    # An asynchronous save does not copy host tensors, so it could race the offloaded optimiser.
    async-save: null
    use-persistent-ckpt-worker: null
