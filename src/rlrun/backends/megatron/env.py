"""Envs on Megatron-RL: a portable one as an agent, and what Megatron-LM's own env files ask for."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from rlrun.backends import checks
from rlrun.backends.mapping import EVALUATION_KEYS
from rlrun.backends.megatron import translate
from rlrun.backends.megatron.versions import ENV_CONFIG, key_of
from rlrun.config.schema import Run
from rlrun.envs.layout import ENV_FOLDER, Layout
from rlrun.findings import Finding, error, warning
from rlrun.probe.needs import HubDataset, Need

ENTRY_SCRIPT = f"{ENV_FOLDER}/rlrun_megatron.py"
TORCHRUN_SCRIPT = f"{ENV_FOLDER}/rlrun_torchrun.py"
LAYOUT = Layout("jsonl", lambda example: {"prompt": example.messages, "problem": example.problem})
ADAPTER_FOLDER = Path(__file__).with_name("adapter")
PRESET_EVAL_PROMPTS = 32
TRAINING_AGENTS = {"examples/rl/environment_configs/math.yaml": 2}
"""Megatron's own env files that mix several agents. `--deep` counts those of any other."""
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


def adapter_files(run: Run, run_dir: Path) -> dict[str, Path | str]:
    """List the adapters. Megatron's own agents run under the entry script too, for its hooks."""
    parts = ["engine", "hooks", "metrics", "samples", "training"]
    parts += ["agent", "prompts", "rewards"] if run.env.is_portable else []
    parts += ["episodes"] if run.env.agents else []
    scripts = ["rlrun_torchrun.py", "rlrun_megatron.py", *(f"rlrun_megatron_{part}.py" for part in parts)]
    copied = {f"{ENV_FOLDER}/{name}": ADAPTER_FOLDER / name for name in scripts}
    return {**copied, **({translate.AGENTS_FILE: _agents(run, run_dir)} if run.env.is_portable else {})}


def adapter_variables(run: Run) -> dict[str, str]:
    """Return the settings that Megatron has no flag for."""
    fields = {"top_k": run.rollout.top_k, "chat_template_kwargs": run.rollout.template_kwargs}
    given = {name: value for name, value in fields.items() if value}
    return {"RLRUN_MEGATRON_REQUEST": json.dumps(given)} if given else {}


def why_not_episodes(run: Run) -> str | None:
    return (
        None if translate.has_hf_tokenizer(run) else "they need a tokenizer of Hugging Face's, with its chat template"
    )


def data_needs(run: Run) -> Iterator[Need]:
    file = str(run.native_args.get(ENV_CONFIG, "")).removeprefix(f"{run.backend.checkout}/")
    example = file.removeprefix("examples/rl/environment_configs/").removesuffix(".yaml")
    for name, *config in _DATA_SETS.get(example, ()):
        yield HubDataset(key_of(ENV_CONFIG), name, config[0] if config else None)


def check(run: Run) -> Iterator[Finding]:
    return _check_portable_env(run) if run.env.is_portable else _check_native_agents(run)


def _agents(run: Run, run_dir: Path) -> str:
    rollout = run.rollout
    arguments = {
        "train_file": str(LAYOUT.train(run_dir)),
        "eval_file": str(LAYOUT.eval(run_dir)),
        "eval_samples": rollout.eval_samples,
        "eval_temperature": rollout.eval_temperature,
        "eval_top_p": 0.0 if rollout.eval_top_p == 1 else rollout.eval_top_p,  # 0 is off.
        "max_prompt_tokens": rollout.max_prompt_tokens or (translate.sequence_length(run) or 1) - 1,
        "max_response_tokens": rollout.max_response_tokens,
        **({"is_in_order": True} if not run.env.shuffle else {}),
    }
    return yaml.safe_dump([{"agent_type": "RlrunAgent", "agent_args": arguments, "weight": 1.0}], sort_keys=False)


def _check_portable_env(run: Run) -> Iterator[Finding]:
    key = key_of(translate.EVAL_PROMPTS)
    if run.native_args.get(translate.EVAL_PROMPTS, PRESET_EVAL_PROMPTS) not in (PRESET_EVAL_PROMPTS, False):
        message = (
            f"With env.reward set, every held-out row is evaluated, so {key} has no effect. env.eval_data or "
            "env.held_out chooses the rows."
        )
        yield warning("no-effect", message, key, "env.reward", fix=[f"{key}=false"])


def _check_native_agents(run: Run) -> Iterator[Finding]:
    key = key_of(ENV_CONFIG)
    data = [part for part in ("env.train_data", "env.eval_data") if run.value(part)]
    if data or ENV_CONFIG not in run.native_args:
        message = (
            f"Without env.reward, Megatron-RL takes its data and reward from its own agents, and env={run.env.name} "
            "is not just one of those. Add env.reward=FILE.py:FUNCTION for your own data; or use env=dapo, "
            f"env=gsm8k, or env=native {key}=FILE"
        )
        message += f", with {' '.join(f'{part}=null' for part in data)}." if data else "."
        yield error("env-not-portable", message, "env.train_data", "env.reward", key)
    of_the_agent = (*checks.OVERLONG_KEYS, *EVALUATION_KEYS, "env.shuffle")
    yield from checks.check_native_graders(run, of_the_agent, "Megatron's own agents")
    # WeightedMultiTask._quantized_counts
    agents = TRAINING_AGENTS.get(str(run.native_args.get(ENV_CONFIG)), 1)
    if run.algorithm.prompts_per_step < agents:
        message = f"Each of the {agents} agents of {key} needs a prompt in every rollout."
        fix = [f"algorithm.prompts_per_step={agents}"]
        yield error("too-few-prompts", message, "algorithm.prompts_per_step", key, fix=fix)
