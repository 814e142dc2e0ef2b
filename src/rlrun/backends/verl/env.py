"""Envs on verl: a portable one's rows and adapters, and the files of a native one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrun.backends import checks, framework
from rlrun.backends.base import Setting
from rlrun.backends.data import ChatRows
from rlrun.backends.mapping import native_settings
from rlrun.backends.verl.versions import ROLLOUT, native_keys, version_of
from rlrun.config.overrides import format_value, removal
from rlrun.config.schema import Run
from rlrun.envs.files import Row
from rlrun.envs.layout import ENV_FOLDER, Example, Layout
from rlrun.findings import Finding, did_you_mean, error, is_placeholder, warning

ADAPTER_FOLDER = Path(__file__).with_name("adapter")
_REWARD, _REWARD_MANAGER = "rlrun_verl.py", "rlrun_verl_manager.py"
_TRAINER, _BUFFER, _SAMPLES = "rlrun_verl_trainer.py", "rlrun_verl_buffer.py", "rlrun_verl_samples.py"
_EPISODES, _LOOPS, _LOOP = "rlrun_verl_episodes.py", f"{ENV_FOLDER}/agent_loops.yaml", "rlrun"
_SAMPLER = "trainer.v1.sampler.custom_sampler"
"""The one hook through which adapters extend the trainer, settle its failed rewards and log its samples."""
_COLUMN_KEYS = ("data.prompt_key", "data.reward_fn_key")
_NAMES_A_FILE = re.compile(r"(custom_reward_function|custom_cls)\.path$|\.(multi_turn|agent)\.\w+_path$")
_OTHER_GRADERS = (
    "custom_reward_function.path",
    "reward_model.enable",
    "reward_manager.module.path",
    "loop_config_path",
)


def _row(example: Example) -> dict[str, Any]:
    return {
        "data_source": "rlrun",
        "prompt": example.messages,
        "reward_model": {"style": "rule", "ground_truth": example.problem},
        "extra_info": {"index": example.index, "split": example.split},
    }


_JSON_LINES, _PARQUET = Layout("jsonl", _row), Layout("parquet", _row)


def data_layout(run: Run) -> Layout:
    return _JSON_LINES if version_of(run).has("@jsonl") else _PARQUET


def evaluates(run: Run) -> bool:
    return bool(run.run.eval_every or run.evaluates_only)


def extends_trainer(run: Run) -> bool:
    """Tell whether the adapter extends the trainer. It does so only for verl's own."""
    return _hook_is_free(run) and not run.backend.entrypoint


def logs_samples(run: Run) -> bool:
    # verl's own dump, trainer.rollout_data_dir, is no substitute: it masks no secret, and has no groups or lengths.
    return bool(_hook_files(run)) and bool(native_keys(run).get("trainer.use_v1", True))


def why_not_episodes(run: Run) -> str | None:
    if not version_of(run).has("@trainer_hooks"):
        return "it is older than verl 0.9"
    return None if logs_samples(run) else f"they need its own v1 trainer, with no {_SAMPLER}"


def adapter_files(run: Run) -> dict[str, Path | str]:
    names = [_REWARD, _reward_file(run)] if run.env.is_portable else []
    names += [_SAMPLES] if _hook_files(run) else []
    names += [_EPISODES] if run.env.agents else []
    copied = {f"{ENV_FOLDER}/{name}": ADAPTER_FOLDER / name for name in (*names, *_hook_files(run))}
    loops = f"- {{name: {_LOOP}, _target_: {Path(_EPISODES).stem}.EpisodeLoop}}\n"
    return {**copied, **({_LOOPS: loops} if run.env.agents else {})}


def variables(run: Run, run_dir: Path) -> dict[str, str]:
    found = framework.variables_with_checkout(run)
    if run.env.agents:  # verl imports an agent loop by name, in Ray's workers.
        found["PYTHONPATH"] = os.pathsep.join(filter(None, [found.get("PYTHONPATH"), str(run_dir / ENV_FOLDER)]))
    return found


def named_files(run: Run) -> dict[str, str]:
    """Return the rewards, tools and data set classes that native keys name, by key."""
    paths = {keys[0]: str(value) for name, value, keys in native_settings(run) if _NAMES_A_FILE.search(name)}
    return {key: path for key, path in paths.items() if not (path.startswith("pkg://") or is_placeholder(path))}


def managed_settings(run: Run, run_dir: Path) -> Iterator[Setting]:
    data, keys = data_layout(run), ("env.reward",)
    yield Setting("data.train_files", str(data.train(run_dir)), ("env.train_data",))
    yield Setting("data.val_files", str(data.eval(run_dir)), ("env.eval_data",))
    yield Setting("reward.custom_reward_function.path", str(run_dir / ENV_FOLDER / _reward_file(run)), keys)
    yield Setting("reward.custom_reward_function.name", "compute_score", keys)
    if run.env.agents:
        keys = (run.env.agents[0].key,)
        yield Setting(f"{ROLLOUT}.agent.agent_loop_config_path", str(run_dir / _LOOPS), keys)
        yield Setting(f"{ROLLOUT}.agent.default_agent_loop", _LOOP, keys)


def hook_settings(run: Run, run_dir: Path) -> Iterator[Setting]:
    if files := _hook_files(run):
        name = "extended_replay_buffer" if len(files) > 1 else "replay_buffer"
        yield Setting(f"{_SAMPLER}.path", str(run_dir / ENV_FOLDER / files[-1]), ("backend.name",))
        yield Setting(f"{_SAMPLER}.name", name, ("backend.name",))


def check(run: Run) -> Iterator[Finding]:
    native = native_keys(run)
    if not run.env.is_portable:
        yield from _check_formats(run)
        return
    for name in run.native_args:
        if name in map(native.version.key_name, _COLUMN_KEYS) or "custom_reward_function.reward_kwargs" in name:
            key = f"native.verl.{name}"
            message = (
                f"rlrun writes the data for env.reward={run.env.reward} and calls it, so {key} would not reach either. "
                "env.prompt_column names the prompts' column."
            )
            yield error("native-key-taken", message, key, "env.reward", fix=[removal(key)])
    if version_of(run).has("@trainer_hooks"):
        if f"{_SAMPLER}.path" in native:
            yield from checks.check_step_hook(run, native.key(f"{_SAMPLER}.path"))
        if not native.get("trainer.use_v1", True):
            yield from checks.check_step_hook(run, native.key("trainer.use_v1"))
    elif version_of(run).has_agent_loop:
        yield from checks.check_step_hook(run, "backend.version", f"the agent loop of {version_of(run).title}")
    elif version_of(run).has("reward.custom_reward_function.path") and not version_of(run).has("@reward_dicts"):
        message = (
            f"{version_of(run).title} takes only a number from a reward, so env.reward could not report a failure."
        )
        yield error(
            "unsupported", message, "env.reward", otherwise="env=native, with verl's own custom_reward_function"
        )


@dataclass(frozen=True, kw_only=True)
class Rows(ChatRows):
    """A need: rows in verl's own layout, each from a source that has a grader."""

    source_column: str
    graded: Sequence[str] | None
    """The sources that have a grader; None if the user's code grades them."""
    reward_key: str

    def fault(self, place: str, row: Row) -> Finding | None:
        if fault := super().fault(place, row):
            return fault
        where = f"{self.key} is {self.path}, whose {place}"
        source = row.get(self.source_column)
        if self.graded is None or source in self.graded or str(source).startswith("aime"):
            return None
        message = (
            f"{where} has {self.source_column}={format_value(str(source or ''))}, for which verl has no grader, so it "
            f"would fail on the first rollout.{did_you_mean(str(source), self.graded)}"
        )
        otherwise = f"name a function in verl's form with {self.reward_key}"
        return error("no-grader", message, self.key, self.reward_key, fix=["env.reward=math"], otherwise=otherwise)


def native_rows(run: Run) -> Iterator[Rows]:
    """List the data files of a native env to check. verl finds their faults only after it has loaded the model."""
    native = native_keys(run)
    if run.backend.entrypoint or "data.custom_cls.path" in native:
        return
    # A checkout may have graders that the release has not.
    has_grader = run.backend.checkout or any(name.endswith(_OTHER_GRADERS) for name in run.native_args)
    # verl/trainer/ppo/v1/trainer_base.py, fit, divides by the steps of an epoch.
    for key, least in {"env.train_data": run.algorithm.prompts_per_step, "env.eval_data": 1}.items():
        path = run.value(key)
        if path and os.path.isfile(path):
            uses_builtin_reward = not has_grader and (key == "env.train_data" or evaluates(run))
            yield Rows(
                "verl",
                key,
                path,
                least,
                prompt_column=str(native.get("data.prompt_key", "prompt")),
                source_column=str(native.get("data.reward_fn_key", "data_source")),
                graded=version_of(run).keys.choices("@reward_sources") if uses_builtin_reward else None,
                reward_key=native.key("reward.custom_reward_function.path"),
            )


def _check_formats(run: Run) -> Iterator[Finding]:
    suffixes = (".parquet", ".json", ".jsonl") if version_of(run).has("@jsonl") else (".parquet",)
    for key in ("env.train_data", "env.eval_data"):
        path = run.value(key)
        if path and "/" in path and not path.endswith(suffixes):
            message = f"{key} is {path}, but {version_of(run).title} reads only {', '.join(suffixes)} files."
            yield warning("data-format", f"{message} Convert it to Parquet.", key)


def _awaits_reward(run: Run) -> bool:
    """Tell whether each response is graded by itself, as it ends. Otherwise the adapter wraps the reward manager."""
    return version_of(run).has_agent_loop and version_of(run).has("@async_reward")


def _reward_file(run: Run) -> str:
    return _REWARD if _awaits_reward(run) else _REWARD_MANAGER


def _hook_files(run: Run) -> list[str]:
    files = [_TRAINER] if extends_trainer(run) else []
    if _hook_is_free(run) and run.env.is_portable:
        files.append(_BUFFER)
    return files


def _hook_is_free(run: Run) -> bool:
    version = version_of(run)
    taken = (*run.native_args, *version.syntax.nulls(run.native_args))
    return version.has("@trainer_hooks") and not any(name.startswith(version.key_name(_SAMPLER)) for name in taken)
