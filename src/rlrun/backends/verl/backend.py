"""Plans `python -m verl.trainer.main_ppo`, or a fork's entry point."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlrun.backends import entry
from rlrun.backends.base import Backend, Command, Facts
from rlrun.backends.mapping import (
    data_need,
    interpreter_need,
    listed_data,
    native_settings,
    several_files,
    weights_need,
)
from rlrun.backends.verl import (
    cluster,
    differences,
    env,
    metrics,
    native,
    native_keys,
    native_rules,
    own_data,
    rules,
    settings,
    table,
    trainer_hook,
    unread,
    weights,
)
from rlrun.backends.verl.memory import usage
from rlrun.backends.verl.overrides import as_overrides, check_text
from rlrun.backends.weights import Converter, Export
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.envs.layout import Layout
from rlrun.findings import Finding
from rlrun.memory.usage import Usage
from rlrun.probe.needs import File, Need, Pretrained
from rlrun.runtime.checkpoints import CheckpointLayout
from rlrun.runtime.state import SaveMarker

ENTRYPOINT = "verl.trainer.main_ppo"


class Verl(Backend):
    title = "verl"
    usual_engine = "vllm"
    support = table.SUPPORT
    reads_data_files = True
    writes_metrics = True
    inspector = Path(__file__).with_name("adapter") / "rlrun_verl_inspector.py"

    def needs(self, run: Run) -> Iterator[Need]:
        checkout = run.backend.checkout
        yield interpreter_need(run, "the interpreter that has verl")
        yield weights_need(run)
        if run.model.tokenizer:
            yield Pretrained("model.tokenizer", run.model.tokenizer, weights=False, tokenizer=True)
        if not run.env.is_portable:
            for key in dict.fromkeys(["env.train_data", settings.eval_data_key(run)]):
                if not several_files(run, settings.DATA[key], key):
                    yield data_need(run, key, "rows in verl's layout")
            for key, path in listed_data(run, settings.DATA).items():
                yield File(key, path, "rows in verl's layout")
            yield from own_data.files(run)
        yield from entry.source_needs(run, _entrypoint(run))
        for key, path in native.files(run).items():
            if checkout or os.path.isabs(path):
                yield File(key, os.path.join(checkout or "", path), "a file that verl loads")

    def check(self, run: Run, facts: Facts) -> Iterator[Finding]:
        yield from native_keys.check(run, facts.installed)
        yield from native_rules.check(run)
        yield from unread.check(run)
        yield from cluster.check(run)
        yield from env.check(run)
        yield from trainer_hook.check(run)
        yield from rules.check(run, facts)
        yield from check_text([*settings.decided(run, Path(run.run.root)), *native_settings(run)])
        yield from differences.check(run)
        yield from metrics.check(run)

    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        proposed = (setting for setting in settings.proposed(run, run_dir) if setting.name not in run.native_args)
        return Command(
            runner=entry.runner(run, _entrypoint(run)),
            entrypoint=_entrypoint(run),
            arguments=as_overrides(run, [*settings.decided(run, run_dir), *proposed, *native_settings(run)]),
            variables=entry.variables(run, run.backend.checkout) | metrics.variables(run, run_dir),
            directory=run.backend.checkout or str(run_dir),
            marker=SaveMarker(f"{settings.CHECKPOINTS}/latest_checkpointed_iteration.txt"),
            starts="alone" if cluster.is_started_by_verl(run) else "ray",
            metrics=metrics.feeds(run),
            files=env.files(run) | trainer_hook.files(run),
            closing_evaluation=("++trainer.val_only=true", "++trainer.val_before_train=true"),
        )

    def ratio_moves_at_once(self, run: Run) -> bool:
        # verl/trainer/ppo/v1/trainer_base.py, _compute_old_log_prob, then takes the sampler's probabilities as old.
        return bool(run.native_args.get("algorithm.rollout_correction.bypass_mode"))

    def checkpoint_layout(self, run: Run) -> CheckpointLayout:
        return weights.checkpoint_layout(run)

    def converter(self, run: Run, export: Export) -> Converter | Finding:
        return weights.converter(run, export)

    def why_not_evaluate(self, run: Run) -> None:
        return None

    def layout_for(self, run: Run) -> Layout:
        return env.data_layout(run)

    def input_files(self, run: Run) -> Mapping[str, str]:
        # A relative path is part of the checkout, which the id must not depend on.
        files = native.files(run) | listed_data(run, settings.DATA)
        return {key: path for key, path in files.items() if os.path.isabs(path)}

    def deciding_native(self, run: Run) -> Mapping[str, NativeValue]:
        return {name: value for name, value in run.native_args.items() if not native.LOGGING.search(name)}

    def memory(self, run: Run, facts: Facts) -> Usage | None:
        return usage(run)

    def leaves_maths_alone(self, native_key: str) -> bool:
        return bool(native.LOGGING.search(native_key) or native.MEMORY_AND_SPEED.search(native_key))


def _entrypoint(run: Run) -> str:
    return run.backend.entrypoint or ENTRYPOINT


BACKEND = Verl()
