"""The data's layout, and the adapter that stands between the interpreter and SkyRL's entry point."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rlrun.backends.skyrl.dialects import dialect_of
from rlrun.config.schema import Run
from rlrun.envs.layout import ENV_FOLDER, Example, Layout

ENV_CLASS = "rlrun"
"""The name under which the adapter registers the run's reward."""
STARTER = f"{ENV_FOLDER}/rlrun_skyrl.py"

SOURCES = Path(__file__).parent / "adapter"


def _row(example: Example) -> dict[str, Any]:
    return {"prompt": example.messages, "env_class": ENV_CLASS, "data_source": "rlrun", "problem": example.problem}


LAYOUT = Layout("jsonl", _row)


def adapter_files(run: Run) -> dict[str, Path]:
    names = ["rlrun_skyrl.py", "rlrun_skyrl_trainer.py", "rlrun_skyrl_worker.py"]
    names += ["rlrun_skyrl_env.py"] * run.env.is_portable
    return {f"{ENV_FOLDER}/{name}": SOURCES / name for name in names}


def adapter_variables(run: Run, steps: int) -> dict[str, str]:
    """The settings that SkyRL has no key for."""
    variables = {}
    if run.overlong_buffer_tokens:
        variables["RLRUN_SKYRL_OVERLONG_TOKENS"] = str(run.overlong_buffer_tokens)
        variables["RLRUN_SKYRL_OVERLONG_PENALTY"] = str(run.algorithm.overlong_penalty)
    if steps and dialect_of(run).is_legacy:
        variables["RLRUN_SKYRL_STEPS"] = str(steps)
    return variables
