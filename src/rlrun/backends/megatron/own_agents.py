"""What Megatron-LM's own env files, in examples/rl/environment_configs, ask for."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun.backends.megatron import flags
from rlrun.config.schema import Run
from rlrun.probe.needs import HubDataset, Need

_AIME, _COUNTDOWN = ("Maxwell-Jia/AIME_2024",), ("Jiayi-Pan/Countdown-Tasks-3to4",)
_GSM8K, _OPEN_MATH = ("openai/gsm8k", "main"), ("nvidia/OpenMathInstruct-2",)
_DATA_SETS: dict[str, list[tuple[str, ...]]] = {
    "countdown": [_COUNTDOWN],
    "dapo": [("BytedTsinghua-SIA/DAPO-Math-17k",), _AIME],
    "default": [_COUNTDOWN, _OPEN_MATH],
    "gsm8k": [_GSM8K],
    "gsm8k_nanov3": [_GSM8K],
    "math": [_OPEN_MATH, ("SynthLabsAI/Big-Math-RL-Verified",), _AIME],
    "openmathinstructv2": [_OPEN_MATH],
}
"""Names, some with a config, that the agents load as they are imported."""


def data_needs(run: Run) -> Iterator[Need]:
    file = str(run.native_args.get(flags.ENV_CONFIG, "")).removeprefix(f"{run.backend.checkout}/")
    for name, *config in _DATA_SETS.get(
        file.removeprefix("examples/rl/environment_configs/").removesuffix(".yaml"), ()
    ):
        yield HubDataset(f"native.megatron.{flags.ENV_CONFIG}", name, config[0] if config else None)
