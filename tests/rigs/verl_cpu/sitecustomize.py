"""Ten of verl's processes import torch and transformers, and collecting garbage meanwhile takes a fifth of the time."""

import gc

import script

gc.set_threshold(200_000)
if script.IS_ON:
    import verl_script  # noqa: F401
if script.HAS_EPISODES:
    import episode_script  # noqa: F401
