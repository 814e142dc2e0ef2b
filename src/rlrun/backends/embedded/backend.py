"""Plans a run of the embedded trainer, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import ValidationError

from rlrun.backends.base import Argument, Backend, Command, Facts
from rlrun.backends.embedded.memory import usage
from rlrun.backends.embedded.options import (
    CHECKPOINTS,
    LAYOUT,
    MARKER,
    MAX_SAMPLING_ROUNDS,
    SCRATCH_FIELDS,
    SCRATCH_MODEL,
    Options,
)
from rlrun.backends.mapping import interpreter_need, weights_need
from rlrun.backends.support import VOCABULARY, differs, exact, unsupported
from rlrun.backends.weights import Converter, Export
from rlrun.config import validation
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, difference, error, note
from rlrun.memory.usage import Usage
from rlrun.probe import extras
from rlrun.probe.needs import Need, Pretrained
from rlrun.runtime.checkpoints import CheckpointLayout

SCRATCH_FAMILIES = ("llama", "qwen2", "qwen3")
_OF_CLUSTERS = (
    *(f"model.parallel.{size}" for size in ("tensor", "pipeline", "context", "expert")),
    *(f"rollout.{key}" for key in ("engine", "engine_gpus", "engine_memory_fraction", "separate_gpus")),
    *("rollout.asynchronous", "rollout.partial", "optim.offload", "hardware.nodes"),
    *("backend.engine", "backend.version", "backend.checkout"),
)


class Embedded(Backend):
    title = "the embedded trainer"
    writes_metrics = True
    layout = LAYOUT
    support = {
        None: {
            **dict.fromkeys(VOCABULARY, exact("computed")),
            **dict.fromkeys(_OF_CLUSTERS, unsupported("One device", "computed")),
            "algorithm.dynamic_sampling": differs(
                "computed", f"After {MAX_SAMPLING_ROUNDS} batches it trains on what it has"
            ),
            "rollout.max_turns": unsupported("Its envs have one turn", "computed"),
            "hardware.gpus_per_node": exact("computed", only=(0, 1)),
        }
    }

    def needs(self, run: Run) -> Iterator[Need]:
        if run.backend.python is None:
            yield extras.EMBEDDED
        else:
            yield interpreter_need(run, "an interpreter that has rlrun and torch")
        model = run.model
        if not model.from_scratch:
            yield weights_need(run)
        if model.tokenizer is not None:
            yield Pretrained("model.tokenizer", model.tokenizer, weights=False, tokenizer=True)

    def check(self, run: Run, facts: Facts) -> Iterator[Finding]:
        yield from _check_options(run)
        yield from _check_scratch_model(run)
        if not run.env.is_portable:
            message = (
                f"env={run.env.name} names no data and reward that the embedded trainer can run: it is a "
                "framework's own env. Add env.train_data=FILE env.reward=FILE.py:FUNCTION, or use env=pick or that "
                "framework's backend."
            )
            yield error("env-not-portable", message, "env.train_data", "env.reward")
        elif run.rollout.max_response_tokens is None and run.rollout.max_total_tokens is None:
            message = "Nothing limits a response's length. Add rollout.max_response_tokens=256."
            yield error("no-length-limit", message, "rollout.max_response_tokens", "rollout.max_total_tokens")
        if run.algorithm.dynamic_sampling:
            message = f"After {MAX_SAMPLING_ROUNDS} batches of prompts, a step trains on the groups that it has."
            yield difference("dynamic-sampling-differs", message, "algorithm.dynamic_sampling")
        if run.run.epochs and facts.env and facts.too_long is None:
            message = f"run.epochs={run.run.epochs} is {facts.steps} steps, counted before long prompts are left out."
            yield note("epochs-before-filter", message, "run.epochs")

    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        return Command(
            runner=[run.backend.python or sys.executable, "-m"],
            entrypoint=run.backend.entrypoint or "rlrun.embedded",
            arguments=[Argument((str(run_dir),), ("run.root",))],
            variables=run.variables,
            directory=str(run_dir),
            marker=MARKER,
            saves_on_sigterm=run.backend.entrypoint is None,
        )

    def checkpoint_layout(self, run: Run) -> CheckpointLayout | None:
        return None if run.backend.entrypoint else CHECKPOINTS

    def converter(self, run: Run, export: Export) -> Converter:
        args = [str(export.checkpoint), str(export.target)]
        if run.model.lora.rank:
            args += [f"--base={run.model.path or export.run_dir / SCRATCH_MODEL}", *["--merge"] * export.merge_lora]
        return Converter([run.backend.python or sys.executable, "-m"], "rlrun.embedded.export", args, run.variables)

    def why_not_evaluate(self, run: Run) -> None:
        return None

    def memory(self, run: Run, facts: Facts) -> Usage | None:
        return usage(run, facts)

    def leaves_maths_alone(self, native_key: str) -> bool:
        return True

    def deciding_native(self, run: Run) -> Mapping[str, NativeValue]:
        # The others change only speed and memory, so a run that ran out of memory can go on with new ones.
        precision = run.native_args.get("precision", "auto")
        return {} if precision == "auto" else {"precision": precision}


def _check_options(run: Run) -> list[Finding]:
    try:
        Options.model_validate(run.native_args)
    except ValidationError as problem:
        return validation.describe(
            problem,
            where=lambda _: "",
            advice=lambda _: "",
            siblings=lambda _: list(Options.model_fields),
            prefix="native.embedded.",
        )
    return []


def _check_scratch_model(run: Run) -> Iterator[Finding]:
    model, shape = run.model, run.model.architecture
    if not model.from_scratch:
        return
    if model.path or model.tokenizer:
        message = f"model={model.name} makes its own weights and tokenizer. To load some, use model=hf model.path=..."
        yield error("weights-given-twice", message, "model.from_scratch", "model.path", "model.tokenizer")
    for name in (
        sorted(shape.model_dump(exclude_defaults=True).keys() - SCRATCH_FIELDS.keys() - {"family", "parameters"})
        if shape
        else ()
    ):
        key = f"model.architecture.{name}"
        yield error("unsupported", f"model.from_scratch would ignore {key}. Use {key}=null.", key)
    if shape and shape.attention_heads % shape.kv_heads:
        message = (
            f"model.architecture.kv_heads={shape.kv_heads} must divide the {shape.attention_heads} attention heads."
        )
        yield error("bad-value", message, "model.architecture.kv_heads")
    if shape is None or shape.family not in SCRATCH_FAMILIES:
        message = f"model.from_scratch needs a model.architecture of the family {', '.join(SCRATCH_FAMILIES)}."
        yield error("unknown-family", message, "model.from_scratch", "model.architecture.family")


BACKEND = Embedded()
