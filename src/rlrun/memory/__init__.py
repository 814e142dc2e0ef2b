"""Arithmetic on a model's shape and a backend's description of itself: how much memory a run takes."""
