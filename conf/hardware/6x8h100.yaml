# Six nodes of eight H100s.
nodes: 6
gpus_per_node: 8
gpu: h100
gpu_memory_gib: 80
