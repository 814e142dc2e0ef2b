# One CUDA GPU of any kind.
nodes: 1
gpus_per_node: 1
