"""Megatron-LM's own GRPO loop, `train_rl.py`."""
