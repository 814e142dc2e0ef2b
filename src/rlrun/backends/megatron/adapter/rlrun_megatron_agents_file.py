"""Checks the file of `--langrl-env-config` as WeightedMultiTask.from_config would, at the first rollout.

The agents are not imported, because they download their data as they are.
"""

from __future__ import annotations

import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

REGISTRY = "megatron/rl/agent/registry.py"
_REQUIRED = ("agent_type", "agent_args", "weight")
_AGENT_SOURCES = ("megatron/rl", "examples/rl/environments")


def check(args: Any, checkout: str) -> list[str]:
    """Raise ValueError for what would fail, and return a message for each argument that would be ignored."""
    file, registry = Path(checkout, args.langrl_env_config or ""), Path(checkout, REGISTRY)
    if not (file.is_file() and registry.is_file()):
        return []
    import yaml

    entries, agents = yaml.safe_load(file.read_bytes()), runpy.run_path(str(registry))["AGENT_REGISTRY"]
    if not isinstance(entries, list) or not all(isinstance(one, dict) and {*_REQUIRED} <= {*one} for one in entries):
        raise ValueError(f"{file} must be a list of agents, each with {', '.join(_REQUIRED)}")
    if any(entry["agent_type"] == "RlrunAgent" for entry in entries):  # rlrun wrote it, for an earlier attempt.
        return []
    for entry in entries:
        if entry["agent_type"] not in agents:
            raise ValueError(f"{file} names {entry['agent_type']}, but {REGISTRY} has only {', '.join(agents)}")
    training = sum(float(entry["weight"]) > 0 and not entry.get("evaluation_only") for entry in entries)
    if not 0 < training <= args.grpo_prompts_per_step:
        raise ValueError(
            f"{file} has {training} agents to train on, and needs from 1 to {args.grpo_prompts_per_step}: each gets "
            "at least one prompt of every rollout"
        )
    return _unread_arguments(entries, agents, file, Path(checkout))


def _unread_arguments(entries: list[dict[str, Any]], agents: Mapping[str, str], file: Path, root: Path) -> list[str]:
    """Describe the arguments that no agent reads. An agent silently accepts any argument."""
    sources = (source for folder in _AGENT_SOURCES for source in (root / folder).rglob("*.py"))
    words = {word for source in sources for word in re.findall(r"\w+", source.read_text(errors="replace"))}
    return [
        f"No agent of Megatron's reads {name}, which {file} gives to {entry['agent_type']}."
        for entry in entries
        if agents[entry["agent_type"]].replace(".", "/").startswith(_AGENT_SOURCES)
        for name in entry["agent_args"] or ()
        if name not in words
    ]
