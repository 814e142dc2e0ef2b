"""An env of data and a reward, as a Megatron-RL agent."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from rlrun.config.schema import Run
from rlrun.envs.layout import ENV_FOLDER, Example, Layout

ENTRY_SCRIPT = f"{ENV_FOLDER}/rlrun_megatron.py"
AGENTS_FILE = f"{ENV_FOLDER}/agents.yaml"
_ADAPTER = Path(__file__).with_name("adapter")


def _row(example: Example) -> dict[str, Any]:
    return {"prompt": example.messages, "problem": example.problem}


LAYOUT = Layout("jsonl", _row)


def files(run: Run, run_dir: Path) -> dict[str, Path | str]:
    """Megatron's own agents run under the entry script too, for their metrics."""
    scripts = ["rlrun_megatron.py", "rlrun_megatron_metrics.py"]
    scripts += ["rlrun_megatron_agent.py"] if run.env.is_portable else []
    copied = {f"{ENV_FOLDER}/{name}": _ADAPTER / name for name in scripts}
    return {**copied, **({AGENTS_FILE: _agents(run, run_dir)} if run.env.is_portable else {})}


def _agents(run: Run, run_dir: Path) -> str:
    rollout = run.rollout
    arguments = {
        "train_file": str(LAYOUT.train(run_dir)),
        "eval_file": str(LAYOUT.eval(run_dir)),
        "eval_samples": rollout.eval_samples,
        "eval_temperature": rollout.eval_temperature,
        "eval_top_p": 0.0 if rollout.eval_top_p == 1 else rollout.eval_top_p,  # 0 is off.
    }
    return yaml.safe_dump([{"agent_type": "RlrunAgent", "agent_args": arguments, "weight": 1.0}], sort_keys=False)
