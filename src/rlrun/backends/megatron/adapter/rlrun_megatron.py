"""Runs Megatron's entry script with rlrun's hooks in place, and the run's agent registered.

torchrun rlrun_megatron.py train_rl.py ARGUMENTS
"""

from __future__ import annotations

import importlib
import logging
import runpy
import sys
from pathlib import Path

import rlrun_megatron_engine
import rlrun_megatron_hooks as hooks
import rlrun_megatron_metrics
import rlrun_megatron_samples  # noqa: F401
import rlrun_megatron_training  # noqa: F401

_AGENTS = ("rlrun_megatron_episodes", "rlrun_megatron_agent")
"""The first of these modules that the run has holds its agent."""
_REGISTRY = "megatron.rl.agent.registry"
_OVERRIDDEN = (
    *("get_trajectory_reward", "get_rollout_response", "_rollout_from_episode"),
    *("_evaluation", "evaluation", "run_evaluation"),
)


def add_agent_hooks() -> None:
    importlib.import_module("rlrun_megatron_prompts")
    importlib.import_module("rlrun_megatron_rewards")
    hooks.rely_on(f"{_REGISTRY}:AGENT_REGISTRY")
    hooks.rely_on(*(f"megatron.rl.agent.reward_only_agent:RewardOnlyAgent.{name}" for name in _OVERRIDDEN))


def main() -> None:
    del sys.argv[0]
    script = Path(sys.argv[0]).absolute()
    sys.path.insert(0, str(script.resolve().parent))  # As if Python had started it.
    agent = next((name for name in _AGENTS if Path(__file__).with_name(f"{name}.py").exists()), None)
    if agent:
        add_agent_hooks()
    if agent == _AGENTS[0]:
        hooks.rely_on("megatron.rl.agent.reward_only_agent:RewardOnlyAgent._run_episode")
    rlrun_megatron_metrics.install()
    hooks.install()
    if agent:  # Megatron takes agents only from this list.
        importlib.import_module(_REGISTRY).AGENT_REGISTRY["RlrunAgent"] = f"{agent}:RlrunAgent"
    if "--exit-signal-handler" in sys.argv:
        rlrun_megatron_engine.outlast_sigterm()
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # It logs every sample; Megatron silences only httpx.
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
