"""Ten of verl's processes import torch and transformers, and collecting garbage meanwhile takes a fifth of the time."""

import gc

gc.set_threshold(200_000)
