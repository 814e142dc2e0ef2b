"""The process that copies a run's metrics to Weights & Biases, beside its trainer and apart from it."""
