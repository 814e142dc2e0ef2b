# The GPU of an Apple silicon Mac.
nodes: 1
gpus_per_node: 1
gpu: mps
