"""Checks of a run whose env has an interaction or tools."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from rlrun.backends.base import Backend, Facts
from rlrun.config.schema import Run
from rlrun.envs.contents import Contents
from rlrun.findings import Finding, error, shell_words, warning
from rlrun.plan.checks import config, no_effect
from rlrun.plan.probe import Probe
from rlrun.probe.tokenizer import UnreadableError
from rlrun.runtime.chat import QUESTION
from rlrun.runtime.tool_calls import NoToolsError, reader_for

_PROMPT, _RESPONSE, _TOTAL = (f"rollout.max_{part}_tokens" for part in ("prompt", "response", "total"))


def check(run: Run, backend: Backend, facts: Facts, probe: Probe) -> Iterator[Finding]:
    key, rollout = run.env.agents[0].key, run.rollout
    if why := backend.why_not_episodes(run):
        yield error("unsupported", f"{backend.title} cannot play the episodes of {key} here: {why}.", key)
    if rollout.partial:
        message = "A partial rollout comes back without its env's state, so an episode cannot go on from one."
        yield error("unsupported", message, "rollout.partial", key, fix=["rollout.partial=false"])
    if not rollout.episode_tokens:
        yield error("no-length-limit", "Nothing limits an episode's length.", _TOTAL, fix=[f"{_TOTAL}=4096"])
    # The other checks saw the run with its episodes merged, which has neither the real limits nor the penalty.
    yield from no_effect.token_limits(run)
    yield from config.check_overlong(run)
    if any(one.tools for one in run.env.agents):
        yield from _check_template(run, backend, probe)
        if rollout.max_turns == 1:
            message = "With rollout.max_turns=1 the model never sees what a tool returns."
            yield warning("no-effect", message, "env.tools", "rollout.max_turns", fix=["rollout.max_turns=8"])
    if facts.env:
        yield from _check_rewards(run, facts.env)


def with_episode_fixes(findings: Iterable[Finding], run: Run) -> Iterator[Finding]:
    """Restate fixes of the token limits. A backend sees all of an episode after its prompt as one response."""
    seen = run.with_episodes_merged()
    for found in findings:
        given = dict(override.partition("=")[::2] for override in found.fix)
        if not given.keys() & {_PROMPT, _RESPONSE}:
            yield found
            continue
        total = sum(
            int(given[key]) if given.get(key, "").isdigit() else seen.value(key) or 0 for key in (_PROMPT, _RESPONSE)
        )
        fix = (*(one for one in found.fix if not one.startswith((_RESPONSE, _TOTAL))), f"{_TOTAL}={total}")
        yield replace(found, fix=fix, message=found.message.replace(shell_words(found.fix), shell_words(fix)))


def _check_template(run: Run, backend: Backend, probe: Probe) -> Iterator[Finding]:
    if not (tokenizer := probe.tokenizer(run, backend)):
        return
    try:
        tokenizer.render([QUESTION])
        reader_for(tokenizer.render)
    except UnreadableError:
        return
    except NoToolsError as problem:
        message = f"The chat template of {run.model.tokenizer or run.model.path or run.model.name} {problem}."
        otherwise = "a model of Qwen's, Llama 3's or Nemotron 3's family, such as model=qwen3_0_6b; or env.interaction"
        yield error("no-tool-template", message, "env.tools", "model.path", otherwise=otherwise)


def _check_rewards(run: Run, contents: Contents) -> Iterator[Finding]:
    for one in contents.data.sets:
        if one.agent is None:
            continue
        code, key = contents.agents[one.agent], one.reward_key
        if code.is_interaction and one.reward is not None:
            message = f"An interaction gives its own rewards, so {key} would be ignored."
            yield error("conflict", message, key, "env.interaction", fix=[f"{key}=null"])
            return
        if one.reward is None and not code.may_give_reward():
            message = f"Nothing grades an episode of env.tools. Add {key}=FILE.py:FUNCTION, or get_reward() to a class."
            yield error("missing-value", message, key, "env.tools")
            return
    if run.env.include and not contents.has_users_code:
        message = "The env is built in, so env.include has no effect."
        yield warning("no-effect", message, "env.include", fix=["env.include=[]"])
