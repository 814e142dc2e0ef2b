"""slime's `--custom-megatron-before-train-step-hook-path`: each update's learning rate as a line of JSON.

slime itself logs the rate only after it has stepped the scheduler.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

FILE = Path(__file__).parents[1] / "slime-rates.jsonl"


def record(args: Any, rollout_id: int, step_id: int, model: Any, optimizer: Any, scheduler: Any) -> None:
    if torch.distributed.get_rank() == 0 and getattr(model[0], "role", "actor") == "actor":
        with FILE.open("a") as file:
            file.write(json.dumps({"step": rollout_id + 1, "lr": scheduler.get_lr(optimizer.param_groups[0])}) + "\n")
