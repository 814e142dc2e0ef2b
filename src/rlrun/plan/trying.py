"""`rlrun try`: one row of an env as the model and the reward will see it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlrun import backends
from rlrun.config.compose import Composer
from rlrun.config.schema import Run
from rlrun.envs import hub_data
from rlrun.envs.data import Problem, as_response, for_reward
from rlrun.envs.sets import Data, DataSet
from rlrun.findings import Finding, RlrunError, by_severity, count, did_you_mean, error, note, warning
from rlrun.plan.planner import open_catalog, plan_one
from rlrun.plan.probe import Probe
from rlrun.plan.reward_trial import RewardTrial, Trial
from rlrun.plan.types import Request
from rlrun.probe import tokenizer
from rlrun.runtime.metrics import for_json
from rlrun.runtime.secrets import Redactor, secret_values
from rlrun.store.env import response_prefix


@dataclass(frozen=True)
class Tried:
    """A prompt, and the reward's scores for it."""

    prompt: str
    tokens: int | None
    answer: Any
    trials: Sequence[Trial]
    findings: Sequence[Finding]

    def to_json(self) -> dict[str, Any]:
        trials = [for_json(trial._asdict() | {"kind": trial.kind or None}) for trial in self.trials]
        findings = [finding.to_json() for finding in self.findings]
        return {
            "prompt": self.prompt,
            "tokens": self.tokens,
            "answer": self.answer,
            "trials": trials,
            "findings": findings,
        }


def try_env(request: Request, row: int, responses: Sequence[str], name: str | None = None) -> Tried:
    """Try a row of a data set, by default the first. What only a launch needs, such as GPUs, may be missing."""
    planned = plan_one(request)
    if invalid := [finding for finding in planned.findings if finding.code in ("unknown-key", "bad-value")]:
        raise RlrunError(*invalid)
    run = planned.job.run
    if not run.env.is_portable:
        message = f"env={run.env.name} is graded by the framework's own code here, which rlrun cannot call."
        raise RlrunError(error("no-reward", message, "env.reward", otherwise="env.reward=FILE.py:FUNCTION or math"))
    is_offline = Composer(open_catalog(request.config_dirs)).site.content.offline
    if is_offline and (missing := [finding for finding in planned.findings if finding.code == "missing-data"]):
        raise RlrunError(*missing)
    probe, data = _with_data(run, is_offline=is_offline)
    chosen = _set(data, name)
    problem, messages, other_answer = _row(chosen, row)
    prompt, tokens, findings = _as_seen(run, probe, messages)
    code = probe.envs.rewards(run)[chosen.reward]
    trial = RewardTrial.of(run, code, for_reward(problem.as_text(), messages), other_answer, row, chosen.name)
    trials, of_reward = trial.run(responses, response_prefix(planned.job, code))
    masked = Redactor(secret_values(run.run.secrets).values()).masked_in
    trials = [one._replace(response=masked(one.response), parts=masked(one.parts)) for one in trials]
    return Tried(masked(prompt), tokens, masked(problem.answer), trials, by_severity([*findings, *of_reward]))


def _with_data(run: Run, *, is_offline: bool) -> tuple[Probe, Data]:
    probe = Probe(use_network=True, is_offline=is_offline)
    probe.envs.contents(run)
    if probe.envs.unfetched:
        for name, key in probe.envs.unfetched.items():
            hub_data.download(name, key)
        probe = Probe(use_network=True)
    return probe, probe.envs.data(run)


def _set(data: Data, name: str | None) -> DataSet:
    if found := next((one for one in data.sets if name in (None, one.name)), None):
        return found
    names = dict.fromkeys(one.name for one in data.sets if one.name)
    message = f"--set is {name}, but the named sets are {', '.join(names) or 'none'}.{did_you_mean(str(name), names)}"
    raise RlrunError(error("usage", message, "env.train_data"))


def _row(own: DataSet, number: int) -> tuple[Problem, list[dict[str, str]], str | None]:
    """Return a row, its chat, and another answer than its own."""
    source, rows = own.scan.source, own.scan.rows
    if number >= rows:
        message = f"--row is {number}, but {source.key} has {count(rows, 'row')}, counted from 0."
        raise RlrunError(error("usage", message, source.key))
    problem, messages, *_ = next(one for at, one in enumerate(source.read()) if at == number)
    answers = (read.problem.answer for read in source.read()) if problem.answer is not None else ()
    others: Iterator[Any] = (answer for answer in answers if answer not in (problem.answer, None))
    return problem, messages, next(map(as_response, others), None)


def _as_seen(run: Run, probe: Probe, messages: tokenizer.Chat) -> tuple[str, int | None, list[Finding]]:
    backend = backends.get(run.backend.name)
    if found := probe.tokenizer(run, backend):
        with contextlib.suppress(tokenizer.UnreadableError):
            prompt, (tokens,), limit = found.render(messages), found.lengths([messages]), backend.prompt_limit(run)
            message = f"This prompt has {tokens:,} tokens, and so would be left out: the limit is {limit}."
            is_too_long = limit is not None and tokens > limit
            return prompt, tokens, [warning("prompts-too-long", message, "rollout.max_prompt_tokens")] * is_too_long
    source = run.model.tokenizer or run.model.path or run.model.name
    message = f"The tokenizer of {source} cannot be read here, so the prompt is shown without its chat template."
    return tokenizer.WORDS.render(messages), None, [note("no-tokenizer", message, "model.path")]
