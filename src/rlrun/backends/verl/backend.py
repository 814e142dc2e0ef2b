"""Plans `python -m verl.trainer.main_ppo`, or a fork's entry point."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlrun.backends import framework
from rlrun.backends.base import Argument, Command, Facts, Setting
from rlrun.backends.framework import FrameworkBackend
from rlrun.backends.mapping import data_need, interpreter_need, listed_data, several_files, weights_need
from rlrun.backends.verl import checkpoints, checks, env, memory, metrics, native, placement, support, translate
from rlrun.backends.verl.versions import VERSIONS, native_keys, version_of
from rlrun.config.schema import Run
from rlrun.findings import Finding
from rlrun.probe.needs import File, Need, Pretrained
from rlrun.runtime.state import SaveMarker

_EVALUATE_ONLY = ("trainer.val_only", "trainer.val_before_train")


class Verl(FrameworkBackend):
    """verl's `main_ppo`."""

    title = "verl"
    versions = VERSIONS
    cells = support.CELLS
    native = native.SPEC
    usual_engine = "vllm"
    reads_data_files = True
    inspector = env.ADAPTER_FOLDER / "rlrun_verl_inspector.py"
    packages = ("verl",)

    version_of = staticmethod(version_of)
    managed_settings = staticmethod(translate.managed_settings)
    default_settings = staticmethod(translate.default_settings)
    layout_for = staticmethod(env.data_layout)
    why_not_episodes = staticmethod(env.why_not_episodes)
    checkpoint_layout = staticmethod(checkpoints.layout)
    converter = staticmethod(checkpoints.converter)
    memory = staticmethod(memory.usage)

    def needs(self, run: Run) -> Iterator[Need]:
        checkout = run.backend.checkout
        yield interpreter_need(run, "the interpreter that has verl")
        yield weights_need(run)
        if run.model.tokenizer:
            yield Pretrained("model.tokenizer", run.model.tokenizer, weights=False, tokenizer=True)
        if not run.env.is_portable:
            for key in dict.fromkeys(["env.train_data", translate.eval_data_key(run)]):
                if not several_files(native_keys(run), translate.DATA[key], key):
                    yield data_need(run, key, "rows in verl's layout")
            for key, path in listed_data(native_keys(run), translate.DATA).items():
                yield File(key, path, "rows in verl's layout")
            yield from env.native_rows(run)
        yield from framework.source_needs(run, self.entrypoint(run))
        for key, path in env.named_files(run).items():
            if checkout or os.path.isabs(path):
                yield File(key, os.path.join(checkout or "", path), "a file that verl loads")

    def check_run(self, run: Run, facts: Facts) -> Iterator[Finding]:
        yield from env.check(run)
        yield from checks.check(run, facts)
        yield from support.differences(run)
        yield from metrics.check(run)

    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        return Command(
            runner=framework.runner(run, self.entrypoint(run)),
            entrypoint=self.entrypoint(run),
            arguments=self.arguments(run, facts, run_dir),
            variables=env.variables(run, run_dir) | metrics.variables(run, run_dir),
            directory=run.backend.checkout or str(run_dir),
            marker=SaveMarker(f"{translate.CHECKPOINTS}/latest_checkpointed_iteration.txt"),
            marks_last_step=version_of(run).has("@marks_checkpoints") and not translate.may_end_early(run),
            starts="alone" if placement.starts_its_own_ray(run) else "ray",
            metrics=metrics.feeds(run),
            files=env.adapter_files(run),
            logs_samples=env.logs_samples(run),
            closing_evaluation=tuple(f"++{version_of(run).key_name(name)}=true" for name in _EVALUATE_ONLY),
        )

    def arguments(self, run: Run, facts: Facts, run_dir: Path) -> list[Argument]:
        # The oldest trees copy each checkpoint to a folder that all runs share, and fail without Hadoop.
        name, version = "trainer.default_hdfs_dir", version_of(run)
        copies = version.keys.default(name) and name not in run.native_args
        nulls = [version.syntax.argument(Setting(name, None, ("run.root",)), version.keys)] if copies else []
        return [*super().arguments(run, facts, run_dir), *nulls]

    def why_not_extend(self, run: Run) -> str | None:
        if not version_of(run).has("@marks_checkpoints"):
            return "this verl cannot resume"
        return "its warm-up is a share of its length" if native_keys(run).get(translate.WARMUP_SHARE) else None

    def ratio_moves_at_once(self, run: Run) -> bool:
        # verl/trainer/ppo/v1/trainer_base.py, _compute_old_log_prob, then takes the sampler's probabilities as old.
        return bool(native_keys(run).get("algorithm.rollout_correction.bypass_mode"))

    def input_files(self, run: Run) -> Mapping[str, str]:
        # A relative path is part of the checkout, which the id must not depend on.
        files = env.named_files(run) | listed_data(native_keys(run), translate.DATA)
        return {key: path for key, path in files.items() if os.path.isabs(path)}


BACKEND = Verl()
