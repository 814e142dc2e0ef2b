"""Describe an RL post-training experiment once, check it before it queues, and run it."""

__version__ = "0.1.0"
