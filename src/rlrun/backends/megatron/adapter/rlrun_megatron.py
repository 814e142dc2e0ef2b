"""Runs Megatron's entry script with the run's agent registered and its metrics recorded.

torchrun rlrun_megatron.py train_rl.py ARGUMENTS
"""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

import rlrun_megatron_metrics

AGENT = "rlrun_megatron_agent"


def main() -> None:
    del sys.argv[0]
    script = Path(sys.argv[0]).absolute()
    sys.path.insert(0, str(script.resolve().parent))  # As if Python had started it.
    rlrun_megatron_metrics.install()
    if Path(__file__).with_name(f"{AGENT}.py").exists():
        # Megatron takes agents only from this list.
        from megatron.rl.agent.registry import AGENT_REGISTRY

        AGENT_REGISTRY["RlrunAgent"] = f"{AGENT}:RlrunAgent"
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
