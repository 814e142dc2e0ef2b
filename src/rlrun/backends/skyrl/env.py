"""Envs on SkyRL: a portable one's rows, the adapter that starts the entry point, and SkyRL's own envs."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlrun.backends.skyrl.versions import CHAT_TEMPLATE, PACKAGES, native_keys, version_of
from rlrun.config.overrides import assignment, format_value
from rlrun.config.schema import Run
from rlrun.envs.layout import ENV_FOLDER, Example, Layout
from rlrun.findings import Finding, error, note, warning

ENV_CLASS = "rlrun"
"""The name under which the adapter registers the run's reward."""
STARTER = f"{ENV_FOLDER}/rlrun_skyrl.py"

ADAPTER_FOLDER = Path(__file__).with_name("adapter")
_ENV_CLASS_KEY = "environment.env_class"
_OWN_ENVS = ("gsm8k", "gsm8k_multi_turn", "aime", "text2sql", "search", "lcb", "searchcode")
_UNDOING_EPISODES = (
    *("generator.batched", "generator.step_wise_trajectories", CHAT_TEMPLATE),
    *(f"generator.inference_engine.enable_return_{what}" for what in ("routed_experts", "sample_support_set")),
)
SINGLE_TURN_ENVS = ("gsm8k", "aime", "lcb")


def _row(example: Example) -> dict[str, Any]:
    return {"prompt": example.messages, "env_class": ENV_CLASS, "data_source": "rlrun", "problem": example.problem}


LAYOUT = Layout("jsonl", _row)


def adapter_files(run: Run) -> dict[str, Path]:
    names = ["rlrun_skyrl.py", "rlrun_skyrl_samples.py", "rlrun_skyrl_trainer.py", "rlrun_skyrl_worker.py"]
    if run.env.is_portable:
        names.append("rlrun_skyrl_env.py")
    if run.env.agents:
        names.append("rlrun_skyrl_episodes.py")
    return {f"{ENV_FOLDER}/{name}": ADAPTER_FOLDER / name for name in names}


def adapter_variables(run: Run, steps: int) -> dict[str, str]:
    """Return the settings that SkyRL has no key for."""
    variables, version = {}, version_of(run)
    if not version.has("@trainer_hooks"):
        variables["RLRUN_SKYRL_LEAVE_TRAINER"] = "1"
    if version.package == PACKAGES[0] and not version.has("@unties_embeddings"):  # The other's are always left.
        variables["RLRUN_SKYRL_LEAVE_WORKERS"] = "1"
    if run.overlong_buffer_tokens:
        variables["RLRUN_SKYRL_OVERLONG_TOKENS"] = str(run.overlong_buffer_tokens)
        variables["RLRUN_SKYRL_OVERLONG_PENALTY"] = str(run.algorithm.overlong_penalty)
    if run.env.agents:
        variables["RLRUN_SKYRL_EPISODES"] = "1"
    if not run.env.shuffle:
        variables["RLRUN_SKYRL_IN_ORDER"] = "1"
    if steps and not version.has_step_limit:
        variables["RLRUN_SKYRL_STEPS"] = str(steps)
    return variables


def why_not_episodes(run: Run) -> str | None:
    native = native_keys(run)
    if not all(map(version_of(run).has, ("@trainer_hooks", "generator.use_cache_salt"))):
        return "its generator is older than that of SkyRL 0.4.0"
    taken = next(filter(native.get, _UNDOING_EPISODES), None)
    return taken and f"they do not work with {native.key(taken)}"


def check(run: Run) -> Iterator[Finding]:
    yield from _check_env_class(run)
    yield from _check_adapter(run)


def _check_env_class(run: Run) -> Iterator[Finding]:
    native = native_keys(run)
    name, key = native.get(_ENV_CLASS_KEY), native.key(_ENV_CLASS_KEY)
    if run.env.is_portable:
        return
    if name is None:
        message = f"SkyRL grades a row that has no env_class as GSM8K. Add {key}=NAME."
        yield warning("no-env-class", message, key)
    elif name not in _OWN_ENVS and not (run.backend.entrypoint or run.backend.checkout):
        # skyrl_gym/envs/__init__.py registers these.
        (nearest,) = difflib.get_close_matches(str(name), _OWN_ENVS, n=1, cutoff=0)
        message = (
            f"SkyRL has no env {format_value(name)}, so a row without an env_class of its own fails the first rollout."
        )
        otherwise = "backend.entrypoint=MODULE with one that registers it"
        yield warning("unknown-env", message, key, fix=[assignment(key, nearest)], otherwise=otherwise)


def _check_adapter(run: Run) -> Iterator[Finding]:
    turns, entrypoint, native = run.rollout.max_turns, run.backend.entrypoint, native_keys(run)
    if turns > 1 and (run.env.is_portable or native.get(_ENV_CLASS_KEY) in SINGLE_TURN_ENVS):
        message = f"rollout.max_turns={turns}, but env={run.env.name} ends after one turn."
        otherwise = f"env=native with an env of SkyRL's that has more, in {native.key(_ENV_CLASS_KEY)}"
        yield error("unsupported", message, "rollout.max_turns", fix=["rollout.max_turns=1"], otherwise=otherwise)
    elif turns > 1 and run.overlong_buffer_tokens:
        message = (
            "The overlong penalty is measured against one turn's limit, and SkyRL rewards a whole episode of up to "
            f"rollout.max_turns={turns}."
        )
        fix = ["algorithm.overlong_fraction=0"]
        yield error("conflict", message, "algorithm.overlong_fraction", "rollout.max_turns", fix=fix)
    additions = {
        "env.reward": run.env.is_portable,
        "algorithm.overlong_fraction": run.overlong_buffer_tokens,
        "env.shuffle": not run.env.shuffle,
        "run.steps": run.run.steps and not version_of(run).has_step_limit,
    }
    added = [key for key, is_used in additions.items() if is_used]
    if not version_of(run).has("@trainer_hooks"):
        lack = f"The trainer of {version_of(run).table().title} lacks parts that rlrun's adapter extends"
        yield warning("trainer-not-adapted", f"{lack}, so the run records no metrics.", "backend.checkout")
        for key, other in (
            ("env.reward", "env=native"),
            ("env.shuffle", "env.shuffle=true"),
            ("run.steps", "run.epochs"),
        ):
            if key in added:
                yield error("unsupported", f"{lack}, and {key} needs them. Use {other}.", key)
    elif entrypoint and added:
        own_penalty = " A length penalty of its own would come on top." if run.overlong_buffer_tokens else ""
        message = (
            f"rlrun adds {' and '.join(added)} to the RayPPOTrainer that {entrypoint} builds. It must do so itself or "
            f"in a Ray task, as SkyRL's entry points do, and not in an actor.{own_penalty}"
        )
        yield note("adapted-entrypoint", message, "backend.entrypoint", *added)
