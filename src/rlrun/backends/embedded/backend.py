"""Plans a run of the embedded trainer, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType

from pydantic import ValidationError

from rlrun.backends.base import Argument, Backend, Command, Facts
from rlrun.backends.embedded.options import MARKER, Options
from rlrun.config import validation
from rlrun.config.schema import NativeValue, Run
from rlrun.findings import Finding, error, note
from rlrun.probe.needs import Extra, Need, Pretrained, SitePath

SCRATCH_FAMILIES = ("llama", "qwen2", "qwen3")


class Embedded(Backend):
    title = "the embedded trainer"
    only = MappingProxyType(
        {
            "hardware.nodes": (1,),
            "hardware.gpus_per_node": (0, 1),
            "model.parallel.tensor": (1,),
            "model.parallel.pipeline": (1,),
            "model.parallel.context": (1,),
            "model.parallel.expert": (1,),
            "optim.offload": (False,),
            "backend.version": (None,),
            "backend.checkout": (None,),
        }
    )

    def needs(self, run: Run) -> Iterator[Need]:
        if run.backend.python is None:
            yield Extra("embedded", ("torch", "transformers", "peft"))
        else:
            what = "an interpreter that has rlrun and torch"
            yield SitePath("backend.python", run.backend.python, what, "backends.embedded.python", is_program=True)
        model = run.model
        if model.path is not None:
            yield Pretrained("model.path", model.path, weights=True, tokenizer=model.tokenizer is None)
        elif not model.from_scratch:
            yield SitePath("model.path", None, "the Hugging Face weights", f"models.{model.name}.path")
        if model.tokenizer is not None:
            yield Pretrained("model.tokenizer", model.tokenizer, weights=False, tokenizer=True)

    def check(self, run: Run, facts: Facts) -> Iterator[Finding]:
        yield from _check_options(run)
        yield from _check_scratch_model(run)
        if run.env.train_data is None or run.env.reward is None:
            message = (
                f"env={run.env.name} names no data and reward that the embedded trainer can run: it is a "
                "framework's own env. Use env=pick or env=copy, or that framework's backend."
            )
            yield error("env-not-portable", message, "env.train_data", "env.reward")
        elif run.rollout.max_response_tokens is None and run.rollout.max_total_tokens is None:
            message = "Nothing limits a response's length. Add rollout.max_response_tokens=256."
            yield error("no-length-limit", message, "rollout.max_response_tokens", "rollout.max_total_tokens")
        if run.run.epochs and (run.rollout.max_prompt_tokens or run.rollout.max_total_tokens):
            message = f"run.epochs={run.run.epochs} is {facts.steps} steps, counted before long prompts are left out."
            yield note("epochs-before-filter", message, "run.epochs")

    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        return Command(
            runner=[run.backend.python or sys.executable, "-m"],
            entrypoint=run.backend.entrypoint or "rlrun.embedded",
            arguments=[Argument((str(run_dir),), ("run.root",))],
            variables=run.backend.variables,
            directory=str(run_dir),
            marker=MARKER,
        )

    def deciding_native(self, run: Run) -> Mapping[str, NativeValue]:
        # The others change only speed and memory, so a run that ran out of memory can go on with new ones.
        precision = run.own_native.get("precision", "auto")
        return {} if precision == "auto" else {"precision": precision}


def _check_options(run: Run) -> list[Finding]:
    try:
        Options.model_validate(run.own_native)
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
    if shape is None or shape.family not in SCRATCH_FAMILIES:
        message = f"model.from_scratch needs a model.architecture of the family {', '.join(SCRATCH_FAMILIES)}."
        yield error("unknown-family", message, "model.from_scratch", "model.architecture.family")


BACKEND = Embedded()
