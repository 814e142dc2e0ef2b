# rlrun's own torch trainer: any Hugging Face causal model, on one CPU, CUDA or MPS device.
name: embedded
