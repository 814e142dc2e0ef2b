"""An env of data and a reward, as a Megatron-RL agent."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from rlrun.backends.megatron import flags
from rlrun.config.schema import Run
from rlrun.envs.layout import ENV_FOLDER, Example, Layout

ENTRY_SCRIPT = f"{ENV_FOLDER}/rlrun_megatron.py"
TORCHRUN_SCRIPT = f"{ENV_FOLDER}/rlrun_torchrun.py"
_ADAPTER = Path(__file__).with_name("adapter")


def _row(example: Example) -> dict[str, Any]:
    return {"prompt": example.messages, "problem": example.problem}


LAYOUT = Layout("jsonl", _row)


def files(run: Run, run_dir: Path) -> dict[str, Path | str]:
    """Megatron's own agents run under the entry script too, for its hooks."""
    parts = ["engine", "hooks", "metrics", "training"]
    parts += ["agent", "prompts", "rewards"] if run.env.is_portable else []
    scripts = ["rlrun_torchrun.py", "rlrun_megatron.py", *(f"rlrun_megatron_{part}.py" for part in parts)]
    copied = {f"{ENV_FOLDER}/{name}": _ADAPTER / name for name in scripts}
    return {**copied, **({flags.AGENTS_FILE: _agents(run, run_dir)} if run.env.is_portable else {})}


def _agents(run: Run, run_dir: Path) -> str:
    rollout = run.rollout
    arguments = {
        "train_file": str(LAYOUT.train(run_dir)),
        "eval_file": str(LAYOUT.eval(run_dir)),
        "eval_samples": rollout.eval_samples,
        "eval_temperature": rollout.eval_temperature,
        "eval_top_p": 0.0 if rollout.eval_top_p == 1 else rollout.eval_top_p,  # 0 is off.
        "max_prompt_tokens": rollout.max_prompt_tokens or (flags.sequence_length(run) or 1) - 1,
        "max_response_tokens": rollout.max_response_tokens,
    }
    return yaml.safe_dump([{"agent_type": "RlrunAgent", "agent_args": arguments, "weight": 1.0}], sort_keys=False)
