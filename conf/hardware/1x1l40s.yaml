# One L40S.
nodes: 1
gpus_per_node: 1
gpu: l40s
gpu_memory_gib: 45
