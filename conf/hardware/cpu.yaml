# This machine's processor.
nodes: 1
gpus_per_node: 0
