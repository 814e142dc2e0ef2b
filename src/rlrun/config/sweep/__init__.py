"""Sweeps: their files, their designs, and the points that they expand to."""
