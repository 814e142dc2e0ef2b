# Eight nodes of eight H100s.
nodes: 8
gpus_per_node: 8
gpu: h100
gpu_memory_gib: 80
