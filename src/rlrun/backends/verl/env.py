"""A portable env on verl: its rows, and the reward function that verl is pointed at."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlrun.backends.mapping import Setting
from rlrun.backends.verl import layout, native
from rlrun.config.schema import Run
from rlrun.envs.layout import ENV_FOLDER, Example, Layout
from rlrun.findings import Finding, error

_ADAPTER, _LEGACY_ADAPTER = "rlrun_verl.py", "rlrun_verl_manager.py"
_COLUMN_KEYS = ("data.prompt_key", "data.reward_fn_key")


def _row(example: Example) -> dict[str, Any]:
    return {
        "data_source": "rlrun",
        "prompt": example.messages,
        "reward_model": {"style": "rule", "ground_truth": example.problem},
        "extra_info": {"index": example.index, "split": example.split},
    }


_JSON_LINES, _PARQUET = Layout("jsonl", _row), Layout("parquet", _row)


def data_layout(run: Run) -> Layout:
    return _PARQUET if layout.is_legacy(run) else _JSON_LINES


def files(run: Run) -> dict[str, Path]:
    names = (_ADAPTER, _reward_file(run)) if run.env.is_portable else ()
    return {f"{ENV_FOLDER}/{name}": Path(__file__).parent / "adapter" / name for name in names}


def _reward_file(run: Run) -> str:
    return _LEGACY_ADAPTER if layout.is_legacy(run) else _ADAPTER


def settings(run: Run, run_dir: Path) -> Iterator[Setting]:
    data, keys = data_layout(run), ("env.reward",)
    yield Setting("data.train_files", str(data.train(run_dir)), ("env.train_data",))
    yield Setting("data.val_files", str(data.eval(run_dir)), ("env.eval_data",))
    section = "custom_reward_function" if layout.is_legacy(run) else "reward.custom_reward_function"
    yield Setting(f"{section}.path", str(run_dir / ENV_FOLDER / _reward_file(run)), keys)
    yield Setting(f"{section}.name", "compute_score", keys)


def check(run: Run) -> Iterator[Finding]:
    for name in run.native_args if run.env.is_portable else ():
        if name in _COLUMN_KEYS or "custom_reward_function.reward_kwargs" in name:
            key = f"native.verl.{name}"
            message = (
                f"rlrun writes the data for env.reward={run.env.reward} and calls it, so {key} would not reach either. "
                f"env.prompt_column names the prompts' column. Use {native.removal(name)}."
            )
            yield error("native-key-taken", message, key, "env.reward")
