"""Checks of what the chat template makes of the prompts: its switches, and prompts that it has been through already."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rlrun.backends.base import Backend, Facts
from rlrun.config.compose import Composed
from rlrun.config.overrides import assignment, removal
from rlrun.config.schema import Run
from rlrun.findings import Finding, did_you_mean, error, warning
from rlrun.plan.probe import Probe
from rlrun.plan.thinking import SWITCH, THINKING, is_short, is_the_presets
from rlrun.probe.tokenizer import Tokenizer, UnreadableError

KWARGS = "rollout.chat_template_kwargs"
_GIVEN_BY_THE_TRAINER = {"messages", "add_generation_prompt", "bos_token", "eos_token", "pad_token", "unk_token"}


def check(composed: Composed, run: Run, backend: Backend, facts: Facts, probe: Probe) -> Iterator[Finding]:
    rollout, sets = run.rollout, facts.env.data.sets if facts.env else ()
    if rollout.thinking is not None and SWITCH in rollout.chat_template_kwargs:
        key = f"{KWARGS}.{SWITCH}"
        yield error("conflict", f"{THINKING} and {key} are one switch.", THINKING, key, fix=[removal(key)])
    marked = next((one.scan for one in sets if one.scan.marked), None)
    may_think = run.env.is_portable and is_short(composed.run) and SWITCH not in backend.template_kwargs(run)
    # Only what could refuse the launch is worth a download.
    may_refuse = bool(
        marked or rollout.chat_template_kwargs or (rollout.thinking is not None and not is_the_presets(composed))
    )
    tokenizer = probe.tokenizer(run, backend, may_download=may_refuse) if may_refuse or may_think else None
    with contextlib.suppress(UnreadableError):
        # A base model without a template sees its prompts as they are.
        if marked and not (tokenizer and tokenizer.files and tokenizer.variables is None):
            message = (
                f"{marked.marked}, so it has been through a chat template, and the model's would be applied on top. "
                "Give the plain question, or a list of messages."
            )
            yield error("templated-twice", message, marked.source.key)
        if tokenizer:
            # A site may keep a preset's model with another template, which then has no thinking to turn off.
            yield from _check_variables(run, tokenizer, None if is_the_presets(composed) else rollout.thinking)
        if tokenizer and may_think and tokenizer.changes_with(SWITCH, False):
            message = f"{run.model.path} thinks by default, and rollout.max_response_tokens cuts most thoughts off."
            otherwise = f"{THINKING}=true if you mean it"
            yield warning("thoughts-cut-off", message, THINKING, fix=[f"{THINKING}=false"], otherwise=otherwise)


def _check_variables(run: Run, tokenizer: Tokenizer, thinking: bool | None) -> Iterator[Finding]:
    known = (tokenizer.variables or frozenset()) - _GIVEN_BY_THE_TRAINER
    subject = f"The chat template of {run.model.tokenizer or run.model.path or run.model.name}"
    if thinking is not None and SWITCH not in known:
        fix = [f"{THINKING}=null", *([assignment(f"{KWARGS}.thinking", thinking)] if "thinking" in known else [])]
        message = f"{subject} has no switch `{SWITCH}`, so {THINKING} would be ignored."
        yield error("no-template-variable", message, THINKING, fix=fix)
    for name in sorted(run.rollout.chat_template_kwargs.keys() - known):
        key = f"{KWARGS}.{name}"
        message = f"{subject} does not read `{name}`, so it would be ignored.{did_you_mean(name, known)}"
        yield error("no-template-variable", message, key, fix=[removal(key)])
