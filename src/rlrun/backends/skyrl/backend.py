"""Plans SkyRL's entry point, inside rlrun's adapter."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rlrun.backends import framework
from rlrun.backends.base import Argument, Command, Facts
from rlrun.backends.data import ChatRows
from rlrun.backends.framework import FrameworkBackend
from rlrun.backends.mapping import (
    data_need,
    eval_interval,
    interpreter_need,
    listed_data,
    native_settings,
    several_files,
    weights_need,
)
from rlrun.backends.native.syntax import HydraOverrides
from rlrun.backends.skyrl import checkpoints, checks, env, memory, metrics, native, support, translate
from rlrun.backends.skyrl.versions import ALGORITHM, PACKAGES, VERSIONS, native_keys, version_of
from rlrun.config.schema import Run
from rlrun.findings import Finding
from rlrun.probe.needs import File, Need
from rlrun.runtime.state import SaveMarker

_EVALUATE_ONLY = ("trainer.epochs", "trainer.ckpt_interval")
"""Both are set to 0. With an interval of -1, SkyRL would not resume."""


class SkyRL(FrameworkBackend):
    """SkyRL's `main_base`, or an entry point that takes the same keys."""

    title = "SkyRL"
    has_temperature_for_each_set = True
    usual_engine = "vllm"
    versions = VERSIONS
    cells = support.CELLS
    native = native.SPEC
    reads_data_files = True
    layout = env.LAYOUT
    inspector = env.ADAPTER_FOLDER / "rlrun_skyrl_inspector.py"
    packages = tuple(f"{name}.utils" for name in PACKAGES)  # skyrl-agent has another folder called skyrl_train.

    managed_settings = staticmethod(translate.managed_settings)
    default_settings = staticmethod(translate.default_settings)
    why_not_episodes = staticmethod(env.why_not_episodes)
    checkpoint_layout = staticmethod(checkpoints.layout)
    converter = staticmethod(checkpoints.converter)
    memory = staticmethod(memory.usage)

    def packages_of(self, version: str | None) -> Sequence[str]:
        return [f"{one.package}.utils" for one in VERSIONS if one.name == version] or self.packages

    def config_choice(self, run: Run) -> tuple[str | None, ...]:
        return HydraOverrides().config_choice(run.native_args)  # Whether the tree is Hydra's is not known yet.

    def needs(self, run: Run) -> Iterator[Need]:
        yield interpreter_need(run, "the interpreter that has SkyRL")
        yield from framework.source_needs(run, self.entrypoint(run))
        yield weights_need(run)
        yield from checks.logger_needs(run)
        if run.env.is_portable:
            return
        if not several_files(native_keys(run), "data.train_data", "env.train_data"):
            yield data_need(run, "env.train_data", "rows in SkyRL's layout")
        if eval_interval(run) and not several_files(native_keys(run), "data.val_data", "env.eval_data"):
            yield data_need(run, "env.eval_data", "held-out rows in SkyRL's layout")
        yield from (File(key, path, "rows in SkyRL's layout") for key, path in self.input_files(run).items())
        # main_base.py, get_train_dataset, wants a step's prompts; dataset.py gives each to the chat template.
        path = run.value("env.train_data")
        if path and os.path.isfile(path) and not run.backend.entrypoint:
            yield ChatRows(self.title, "env.train_data", path, run.algorithm.prompts_per_step)

    def input_files(self, run: Run) -> Mapping[str, str]:
        return {key: path for key, path in listed_data(native_keys(run), translate.DATA).items() if os.path.isabs(path)}

    def check_run(self, run: Run, facts: Facts) -> Iterator[Finding]:
        yield from env.check(run)
        yield from checks.check(run, facts)
        yield from support.differences(run)

    def arguments(self, run: Run, facts: Facts, run_dir: Path) -> list[Argument]:
        version = version_of(run)
        return [
            *(Argument((word,), ("backend.version",)) for word in version.preamble),
            *version.arguments(run, self.settings(run, facts.steps, run_dir)),
            *(version.syntax.argument(null, version.table()) for null in version.own_settings(translate.nulls(run))),
            *version.arguments(run, native_settings(run)),
        ]

    def leaves_template_to_native_keys(self, run: Run) -> bool:
        return bool(run.native_args.get("generator.batched")) or super().leaves_template_to_native_keys(run)

    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        entrypoint = self.entrypoint(run)
        python, *options = framework.runner(run, entrypoint)
        return Command(
            runner=[python, str(run_dir / env.STARTER), *options],
            entrypoint=entrypoint,
            arguments=self.arguments(run, facts, run_dir),
            variables={**_variables(run), **env.adapter_variables(run, facts.steps)},
            directory=run.backend.checkout or str(run_dir),
            marker=SaveMarker(f"{translate.CHECKPOINTS}/latest_ckpt_global_step.txt"),
            starts="ray",
            metrics=metrics.feeds(run),
            files=env.adapter_files(run),
            logs_samples=version_of(run).has("@trainer_hooks"),
            closing_evaluation=tuple(f"{version_of(run).key_name(name)}=0" for name in _EVALUATE_ONLY),
        )

    def ratio_moves_at_once(self, run: Run) -> bool:
        keys = native_keys(run)
        # ppo_utils.py, compute_policy_loss_cispo
        is_to_sampler = keys.get(f"{ALGORITHM}.cispo.cispo_anchor") == "rollout"
        # worker.py takes the old probabilities in eval mode, and the new ones in training mode.
        drops_out = run.model.lora.rank and keys.get("trainer.policy.model.lora.dropout")
        return bool((is_to_sampler and run.algorithm.policy_loss in ("cispo", "native")) or drops_out)


def _variables(run: Run) -> Mapping[str, str]:
    # SkyRL passes PYTHONPATH on to Ray's workers only when told to.
    variables = framework.variables_with_checkout(run)
    return {"SKYRL_PYTHONPATH_EXPORT": "1", **variables} if variables.get("PYTHONPATH") else variables


BACKEND = SkyRL()
