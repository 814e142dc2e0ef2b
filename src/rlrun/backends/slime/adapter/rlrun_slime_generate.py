"""slime's `--custom-generate-function-path`, for held-out sets that differ in their temperature."""

from __future__ import annotations

from typing import Any

import rlrun_reward
from slime.rollout import sglang_rollout


async def generate(args: Any, sample: Any, sampling_params: dict[str, Any]) -> Any:
    temperature = rlrun_reward.tag_of(sample.label).get("temperature", sampling_params["temperature"])
    return await sglang_rollout.generate(args, sample, sampling_params | {"temperature": temperature})
