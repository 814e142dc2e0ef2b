"""Plans `python train.py` in a slime checkout."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlrun.backends import entry
from rlrun.backends.base import Backend, Command, Facts
from rlrun.backends.mapping import as_flags, data_need, eval_interval, interpreter_need, required, weights_need
from rlrun.backends.slime import (
    checkpoints,
    coding_agent,
    dialects,
    differences,
    engines,
    flags,
    metrics,
    native,
    portable,
    rules,
)
from rlrun.backends.slime.inputs import MegatronCheckout, PromptFile, is_unfilled
from rlrun.backends.slime.memory import usage
from rlrun.backends.weights import Converter, Export
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.envs.layout import ENV_FOLDER
from rlrun.findings import Finding
from rlrun.memory.usage import Usage
from rlrun.probe.needs import File, Need, SitePath
from rlrun.runtime.checkpoints import CheckpointLayout

READ_AT_START = ("custom-config-path", "eval-config", "megatron-config-path", "sglang-config")


class Slime(Backend):
    title = "slime"
    usual_engine = "sglang"
    support = dialects.SUPPORT
    reads_data_files = True
    layout = portable.LAYOUT
    writes_metrics = True
    starts_from = ("model.path", "model.megatron_checkpoint")
    saves_as = "model.megatron_checkpoint"
    inspector = Path(__file__).with_name("adapter") / "rlrun_slime_inspector.py"

    def needs(self, run: Run) -> Iterator[Need]:
        yield from _install_needs(run)
        yield from _model_needs(run)
        if not run.env.is_portable:
            yield from _data_needs(run)
        yield from _native_file_needs(run)
        yield from coding_agent.needs_of(run)

    def check(self, run: Run, facts: Facts) -> Iterator[Finding]:
        yield from native.check(run, facts)
        yield from rules.check(run, facts)
        yield from differences.check(run)

    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        checkout, entrypoint = required(run, "backend.checkout"), flags.entry_point(run)
        files = _adapter_files(run)
        variables = metrics.VARIABLES | engines.variables(run) | entry.variables(run, checkout)
        if files:  # slime imports them by name, in Ray's workers.
            variables["PYTHONPATH"] += f"{os.pathsep}{run_dir / ENV_FOLDER}"
        return Command(
            runner=entry.runner(run, entrypoint),
            entrypoint=entrypoint,
            arguments=as_flags(flags.all_flags(run, run_dir)),
            variables=variables,
            directory=checkout,
            marker=checkpoints.MARKER,
            starts="ray",
            metrics=tuple(metrics.feeds(run)),
            files=files,
            closing_evaluation=metrics.closing_evaluation(run, facts.steps),
        )

    def deciding_native(self, run: Run) -> Mapping[str, NativeValue]:
        present = ((name, value) for name, value in run.native_args.items() if value is not False)
        return {name: value for name, value in present if not native.LOGGING.match(name)}

    def memory(self, run: Run, facts: Facts) -> Usage | None:
        return usage(run)

    def leaves_maths_alone(self, native_key: str) -> bool:
        return bool(native.LOGGING.match(native_key) or native.MEMORY_OR_SPEED.match(native_key))

    def ratio_moves_at_once(self, run: Run) -> bool:
        return any(map(run.native_args.get, ("use-rollout-logprobs", "keep-old-actor")))  # actor.py, train_actor

    def checkpoint_layout(self, run: Run) -> CheckpointLayout:
        return checkpoints.layout(run)

    def converter(self, run: Run, export: Export) -> Converter | Finding:
        return checkpoints.converter(run, export)

    def why_not_evaluate(self, run: Run) -> str | None:
        if flags.entry_point(run) == flags.STEP_AHEAD_ENTRY_POINT:
            return f"its {flags.STEP_AHEAD_ENTRY_POINT} evaluates only after a rollout, unlike {flags.ENTRY_POINT}"
        return None


def _adapter_files(run: Run) -> dict[str, Path]:
    modules = {
        portable.REWARD_MODULE: run.env.is_portable,
        metrics.EVALUATION_MODULE: metrics.records_evaluations(run),
        metrics.RATE_MODULE: metrics.records_rates(run),
    }
    sources = Path(__file__).with_name("adapter")
    return {f"{ENV_FOLDER}/{module}.py": sources / f"{module}.py" for module, is_used in modules.items() if is_used}


def _install_needs(run: Run) -> Iterator[Need]:
    checkout, script = run.backend.checkout, entry.script_of(flags.entry_point(run))
    yield interpreter_need(run, "the interpreter that has slime's dependencies")
    yield SitePath("backend.checkout", checkout, "a clone of slime", "backends.slime.checkout", holding=script)
    if search_path := run.variables.get("PYTHONPATH"):
        yield MegatronCheckout(search_path, checkout or "")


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


def _data_needs(run: Run) -> Iterator[Need]:
    evaluates = eval_interval(run) and (run.env.eval_data or not flags.has_native_eval_data(run))
    for key in ("env.train_data", "env.eval_data") if evaluates else ("env.train_data",):
        yield data_need(run, key, "rows in slime's layout")
        if path := run.value(key):
            yield _prompt_file(run, key, path)


def _prompt_file(run: Run, key: str, path: str) -> PromptFile:
    given, is_eval = run.native_args, key == "env.eval_data"
    if not dialects.is_recorded(run) or "data-source-path" in given:
        return PromptFile(key, path)  # Its reader is not the one that rlrun knows.
    makes_chats = given.get("apply-chat-template") or given.get("multimodal-keys")
    return PromptFile(
        key,
        path,
        tuple(_row_fields(run, is_eval=is_eval)),
        least_rows=1 if is_eval or run.evaluates_only else run.algorithm.prompts_per_step,
        untemplated_model=None if makes_chats else run.model.path,
    )


def _row_fields(run: Run, *, is_eval: bool) -> Iterator[tuple[str, str]]:
    for name in ("input-key", "label-key"):
        named_by = f"eval-{name}" if is_eval and f"eval-{name}" in run.native_args else name
        if field := run.native_args.get(named_by):
            yield native.key_of(named_by), str(field)


def _native_file_needs(run: Run) -> Iterator[Need]:
    for name in READ_AT_START:
        path = run.native_args.get(name)
        if isinstance(path, str) and not is_unfilled(path) and (os.path.isabs(path) or run.backend.checkout):
            yield File(native.key_of(name), os.path.join(run.backend.checkout or "", path), "which slime reads")


BACKEND = Slime()
