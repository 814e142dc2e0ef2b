"""With this folder and ../common on PYTHONPATH, every process of a SkyRL 0.4.0 run uses the CPU for its GPU."""

import gc

import script
import skyrl_cpu  # noqa: F401

gc.set_threshold(200_000)  # Collecting while torch and transformers are imported only costs time.
if script.IS_ON:
    import skyrl_script  # noqa: F401
if script.HAS_EPISODES:
    import episode_script  # noqa: F401
