"""`rlrun try`: one row of an env as the model and the reward will see it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlrun import backends
from rlrun.config.compose import Composer
from rlrun.config.schema import Run
from rlrun.envs import hub_data
from rlrun.envs.data import Problem, as_response, for_reward
from rlrun.envs.sets import Data, DataSet
from rlrun.findings import Finding, RlrunError, by_severity, count, did_you_mean, error, note, warning
from rlrun.plan.checks import episodes
from rlrun.plan.episode_trial import EpisodeTrial, Replier, in_turn
from rlrun.plan.planner import open_catalog, plan_one
from rlrun.plan.probe import Probe
from rlrun.plan.reward_trial import RewardTrial, Trial, row_in_words
from rlrun.plan.types import Request
from rlrun.probe import tokenizer
from rlrun.runtime.metrics import for_json
from rlrun.runtime.reward import ENV_FAILED, one_safe_line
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
    transcript: Mapping[str, Any] = field(default_factory=dict)
    """The `messages`, `turns` and `finish` of an episode, which is then the one trial."""

    def to_json(self) -> dict[str, Any]:
        trials = [for_json({**one._asdict(), "kind": one.kind or None, **self.transcript}) for one in self.trials]
        findings = [finding.to_json() for finding in self.findings]
        return {
            "prompt": self.prompt,
            "tokens": self.tokens,
            "answer": self.answer,
            "trials": trials,
            "findings": findings,
        }


def try_env(
    request: Request, row: int, responses: Sequence[str], name: str | None = None, by_hand: Replier | None = None
) -> Tried:
    """Try a row of a data set, by default the first. What only a launch needs, such as GPUs, may be missing.

    In an episode, the responses are the model's turns. If there are none, `by_hand` gives them.
    """
    planned = plan_one(request)
    if invalid := [finding for finding in planned.findings if finding.code in ("unknown-key", "bad-value", "bad-env")]:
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
    text, masked = for_reward(problem.as_text(), messages), Redactor(secret_values(run.run.secrets).values()).masked_in
    tried = Tried(prompt, tokens, problem.answer, [], findings)
    if chosen.agent is not None:
        backend = backends.get(run.backend.name)
        facts = replace(planned.job.facts, env=probe.envs.contents(run))
        checks = episodes.check(run, backend, facts, probe)
        if unusable := [one for one in checks if one.level == "error" and one.code != "unsupported"]:
            raise RlrunError(*unusable)
        code, reward_key = probe.envs.agents(run)[chosen.agent], None if chosen.reward is None else chosen.reward_key
        played = messages, text, row_in_words(row, chosen.name)
        trial = EpisodeTrial.of(run, code, played, reward_key, probe.tokenizer(run, backend))
        if by_hand and not responses:
            tried = _played(tried, trial, lambda messages: by_hand(masked(messages)))
        else:
            tried = _played(tried, trial, in_turn(responses) if responses else None)
        responses = [one.response for one in tried.trials if one.score is None and not one.failure]
    if chosen.reward is not None and (responses or chosen.agent is None):
        reward = probe.envs.rewards(run)[chosen.reward]
        graded = RewardTrial.of(run, reward, text, other_answer, row, chosen.name)
        trials, of_reward = graded.run(responses, response_prefix(planned.job, reward))
        tried = replace(tried, trials=trials, findings=[*tried.findings, *of_reward])
    trials = [one._replace(response=masked(one.response), parts=masked(one.parts)) for one in tried.trials]
    texts = masked(tried.prompt), tried.tokens, masked(tried.answer)
    return Tried(*texts, trials, by_severity(tried.findings), masked(tried.transcript))


def _played(tried: Tried, trial: EpisodeTrial, reply: Replier | None) -> Tried:
    played = trial.play(reply)
    tried, episode = replace(tried, findings=[*tried.findings, *played.findings]), played.episode
    if not (episode and episode.turns):
        return tried
    outcome, secrets = episode.outcome or {}, trial.interpreter.secrets
    failure = one_safe_line(ENV_FAILED + outcome["message"], secrets) if "failure" in outcome else None
    finish = "turns" if episode.finish == "length" else episode.finish  # The replies ran out.
    return replace(
        tried,
        prompt=played.prompt,
        tokens=None if tried.tokens is None else trial.tokenizer.lengths_of([played.prompt])[0],
        trials=[Trial("", episode.reply, outcome.get("score"), outcome.get("extras", {}), failure)],
        transcript={"messages": episode.messages, "turns": len(episode.turns), "finish": finish},
    )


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
            prompt, (tokens,) = found.render(messages), found.lengths([messages])
            limit = backend.prompt_limit(run.with_episodes_merged())
            message = f"This prompt has {tokens:,} tokens, and so would be left out: the limit is {limit}."
            is_too_long = limit is not None and tokens > limit
            return prompt, tokens, [warning("prompts-too-long", message, "rollout.max_prompt_tokens")] * is_too_long
    source = run.model.tokenizer or run.model.path or run.model.name
    message = f"The tokenizer of {source} cannot be read here, so the prompt is shown without its chat template."
    if any(one.tools for one in run.env.agents):
        message += " Tool calls are read as JSON in <tool_call> tags."
    return tokenizer.WORDS.render(messages), None, [note("no-tokenizer", message, "model.path")]
