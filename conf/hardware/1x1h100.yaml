# One H100.
nodes: 1
gpus_per_node: 1
gpu: h100
gpu_memory_gib: 80
