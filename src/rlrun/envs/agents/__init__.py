"""The built-in interactions and tools. Each file is copied into a run, and imports nothing of rlrun."""
