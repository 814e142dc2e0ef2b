"""The flags and rules of Megatron-Core, for every framework that trains with it."""

from rlrun.backends.mcore.combinations import check_flags
from rlrun.backends.mcore.layout import (
    MAMBA_GROUPS,
    UNEVEN_STAGES,
    check_batch,
    check_tensor_split,
    data_parallel,
    has_own_stages,
)
from rlrun.backends.mcore.model import check_model
from rlrun.backends.mcore.schedule import check_warmup
from rlrun.backends.mcore.settings import FAMILIES, SHAPE_RENAMES, TRAINING_RENAMES, shape_settings, training_settings

__all__ = [
    "FAMILIES",
    "MAMBA_GROUPS",
    "SHAPE_RENAMES",
    "TRAINING_RENAMES",
    "UNEVEN_STAGES",
    "check_batch",
    "check_flags",
    "check_model",
    "check_tensor_split",
    "check_warmup",
    "data_parallel",
    "has_own_stages",
    "shape_settings",
    "training_settings",
]
