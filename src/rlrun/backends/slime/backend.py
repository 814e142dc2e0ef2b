"""Plans `python train.py` in a slime checkout."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from rlrun.backends import framework
from rlrun.backends.base import Command, Facts
from rlrun.backends.mapping import interpreter_need, required, weights_need
from rlrun.backends.mcore.trainer import FlagsBackend
from rlrun.backends.slime import checkpoints, checks, coding_agent, env, memory, metrics, native, support, translate
from rlrun.backends.slime.versions import ENTRYPOINT, STEP_AHEAD_ENTRYPOINT, VERSIONS, entrypoint_of, key_of, version_of
from rlrun.config.schema import Run
from rlrun.envs.layout import ENV_FOLDER
from rlrun.findings import Finding, is_placeholder
from rlrun.probe.needs import File, Need, SitePath

READ_AT_START = ("custom-config-path", "eval-config", "megatron-config-path", "sglang-config")


class Slime(FlagsBackend):
    """slime's `train.py`, or its `train_async.py`."""

    title = "slime"
    has_temperature_for_each_set = True
    usual_engine = "sglang"
    versions = VERSIONS
    cells = support.CELLS
    native = native.SPEC
    reads_data_files = True
    layout = translate.LAYOUT
    starts_from = ("model.path", "model.megatron_checkpoint")
    saves_as = "model.megatron_checkpoint"
    inspector = env.ADAPTER_FOLDER / "rlrun_slime_inspector.py"
    packages = ("slime",)
    libraries = ("megatron.training",)

    version_of = staticmethod(version_of)
    managed_settings = staticmethod(translate.managed_settings)
    default_settings = staticmethod(translate.default_settings)
    layout_for = staticmethod(translate.data_layout)
    why_not_episodes = staticmethod(env.why_not_episodes)
    checkpoint_layout = staticmethod(checkpoints.layout)
    converter = staticmethod(checkpoints.converter)
    memory = staticmethod(memory.usage)

    def needs(self, run: Run) -> Iterator[Need]:
        yield from _install_needs(run)
        yield from _model_needs(run)
        if not run.env.is_portable:
            yield from env.data_needs(run)
        yield from _native_file_needs(run)
        yield from coding_agent.needs_of(run)

    def check_run(self, run: Run, facts: Facts) -> Iterator[Finding]:
        yield from checks.check(run, facts)
        yield from env.check(run)
        yield from support.differences(run)

    def without_spare_flags(self, run: Run) -> Run:
        """The preset spells out slime's default top-k, which `rollout.top_k` replaces."""
        if run.rollout.top_k and run.native_args.get("rollout-top-k") == -1:
            others = {name: value for name, value in run.native_args.items() if name != "rollout-top-k"}
            run = run.with_values({"native": {**run.native, run.backend.name: others}})
        return super().without_spare_flags(run)

    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        checkout, entrypoint = required(run, "backend.checkout"), entrypoint_of(run)
        files = env.adapter_files(run)
        variables = metrics.variables(run) | translate.allocator_variables(run)
        variables |= framework.variables_with_checkout(run, checkout)
        if files:  # slime imports them by name, in Ray's workers.
            variables["PYTHONPATH"] += f"{os.pathsep}{run_dir / ENV_FOLDER}"
        return Command(
            runner=framework.runner(run, entrypoint),
            entrypoint=entrypoint,
            arguments=self.arguments(self.without_spare_flags(run), facts, run_dir),
            variables=variables,
            directory=checkout,
            marker=checkpoints.MARKER,
            starts="ray",
            metrics=tuple(metrics.feeds(run)),
            files=files,
            logs_samples=metrics.needs_sample_log(run),
            closing_evaluation=metrics.closing_evaluation(run, facts.steps),
        )

    def ratio_moves_at_once(self, run: Run) -> bool:
        return any(map(run.native_args.get, ("use-rollout-logprobs", "keep-old-actor")))  # actor.py, train_actor

    def why_not_evaluate(self, run: Run) -> str | None:
        if entrypoint_of(run) == STEP_AHEAD_ENTRYPOINT:
            return f"its {STEP_AHEAD_ENTRYPOINT} evaluates only after a rollout, unlike {ENTRYPOINT}"
        if version_of(run).has("@always_trains"):
            return f"its {ENTRYPOINT} evaluates only in a run that trains"
        return None


def _install_needs(run: Run) -> Iterator[Need]:
    checkout, script = run.backend.checkout, framework.script_of(entrypoint_of(run))
    yield interpreter_need(run, "the interpreter that has slime's dependencies")
    yield framework.checkout_need(run, "a clone of slime", script)
    if search_path := run.variables.get("PYTHONPATH"):
        yield checks.MegatronCheckout(search_path, checkout or "")


def _model_needs(run: Run) -> Iterator[Need]:
    model = run.model
    if model.megatron_checkpoint:
        key, site_key = "model.megatron_checkpoint", f"models.{model.name}.megatron_checkpoint"
        yield SitePath(key, model.megatron_checkpoint, "the weights in Megatron's format", site_key)
    if model.path and not os.path.isabs(model.path) and not model.megatron_checkpoint:
        what = "a folder of Hugging Face weights (slime does not download them)"
        yield SitePath("model.path", model.path, what, f"models.{model.name}.path")
    else:
        yield weights_need(run)


def _native_file_needs(run: Run) -> Iterator[Need]:
    for name in READ_AT_START:
        path = run.native_args.get(name)
        if isinstance(path, str) and not is_placeholder(path) and (os.path.isabs(path) or run.backend.checkout):
            yield File(key_of(name), os.path.join(run.backend.checkout or "", path), "which slime reads")


BACKEND = Slime()
