"""The checks of a plan that are the same on every backend, by subject."""
