"""Runs as SLURM jobs and arrays."""
