"""Checks of a portable env: its data, the length of its prompts, and its reward, which a launch tries."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlrun.backends.base import Backend, Facts
from rlrun.config.overrides import assignment
from rlrun.config.schema import Run
from rlrun.config.schema.env import GYM_REWARD
from rlrun.envs import templates
from rlrun.envs.agent_code import AgentCode
from rlrun.envs.contents import Contents
from rlrun.envs.reward_code import RewardCode, check_source
from rlrun.envs.scans import Scan
from rlrun.envs.sets import Data, DataSet
from rlrun.findings import Finding, Level, RlrunError, finding, note, relative_path, warning
from rlrun.plan.env_probe import EnvProbe
from rlrun.plan.probe import Probe
from rlrun.plan.reward_trial import RewardTrial, row_in_words, search_path
from rlrun.probe.tokenizer import Tokenizer


def check(run: Run, backend: Backend, machine: Probe) -> list[Finding]:
    if not run.env.is_portable:
        return []
    probe = machine.envs
    found: list[Finding] = []
    for check_part in (_check_data, _check_rewards, _check_agents):
        try:
            found += check_part(run, probe)
        except RlrunError as problem:
            found += problem.findings
    layout = backend.layout_for(run)
    if layout and layout.format == "parquet":
        found += filter(None, [probe.missing_extra("pyarrow")])
    should_try = probe.is_launching and all(one.level != "error" for one in found)
    if should_try and (contents := probe.contents(run)):
        found += _try_rewards(run, contents, probe)
        if contents.agents:
            found += _try_agents(run, contents, probe, machine.tokenizer(run, backend))
    return found


def check_prompt_lengths(run: Run, facts: Facts) -> Iterator[Finding]:
    long = facts.too_long
    if not (facts.env and long and (long.train or long.eval)):
        return
    data, rollout = facts.env.data, run.rollout
    is_trained, is_evaluated = not run.evaluates_only, bool(run.run.eval_every or run.evaluates_only)
    used = [*(data.train if is_trained or run.env.is_mix else ()), *(data.eval if is_evaluated else ())]
    most_lost = [one for one in used if 2 * long.of(one) > one.rows]
    is_too_few = data.train_rows - len(long.train) < run.algorithm.prompts_per_step <= data.train_rows
    fix, total = [f"rollout.max_prompt_tokens={long.longest}"], long.longest + (rollout.max_response_tokens or 1)
    if rollout.max_total_tokens and rollout.max_total_tokens < total:
        fix.append(f"rollout.max_total_tokens={total}")
    message = (
        f"{len(long.train):,} of the {data.train_rows:,} training prompts and {len(long.eval):,} of the "
        f"{data.eval_rows:,} held-out ones have over {long.limit:,} tokens, and would be left out."
    )
    if names := dict.fromkeys(one.name for one in most_lost if one.name):
        message += f" That is most of {' and '.join(names)}."
    level: Level = "error" if most_lost or (is_trained and is_too_few and not run.env.is_mix) else "warning"
    yield finding(level, "prompts-too-long", message, "rollout.max_prompt_tokens", fix=fix)


def _try_rewards(run: Run, contents: Contents, probe: EnvProbe) -> Iterator[Finding]:
    for name, one in _tried_sets(contents.data):
        if one.reward is None:
            continue
        code, scan = contents.rewards[one.reward], one.scan
        trial = RewardTrial.of(run, code, scan.first, scan.other_answer, name=name)
        # These want a sum in tags and not the bare answer, or have tasks with many right answers.
        expected = "reward-cannot-tell" if code.name in ("countdown", GYM_REWARD) else None
        yield from (found for found in probe.cached(RewardTrial.findings, trial) if found.code != expected)


def _try_agents(run: Run, contents: Contents, probe: EnvProbe, tokenizer: Tokenizer | None) -> Iterator[Finding]:
    from rlrun.plan.episode_trial import EpisodeTrial  # A dry run has no use for it.

    at_once = min(run.env.max_episodes, max(run.algorithm.samples_per_step, contents.data.eval_samples))
    for name, one in _tried_sets(contents.data):
        if one.agent is None:
            continue
        code, messages = contents.agents[one.agent], next(one.scan.source.read()).messages
        row = messages, one.scan.first, row_in_words(0, name)
        trial = EpisodeTrial.of(run, code, row, None if one.reward is None else one.reward_key, tokenizer)
        yield from (found := probe.cached(EpisodeTrial.findings, trial))
        if code.url and all(other.code == "env-fails" for other in found):
            yield from probe.cached(EpisodeTrial.check_sessions, trial, at_once)


def _tried_sets(data: Data) -> Iterator[tuple[str, DataSet]]:
    """Yield each set after its name. A held-out one is passed over if it is like the training data."""
    trained = {(one.reward, one.agent, one.scan.chosen) for one in data.train}
    for one in data.sets:
        if one.split == "train" or (one.reward, one.agent, one.scan.chosen) not in trained:
            yield one.name or ("env.eval_data" if one.split == "eval" else ""), one


def _check_data(run: Run, probe: EnvProbe) -> Iterator[Finding]:
    env, data = run.env, probe.data(run)
    if not data.held_out and (env.held_out or env.split_seed):
        key = "env.held_out" if env.held_out else "env.split_seed"
        message = f"{key} has no effect where there is eval data."
        if env.eval_data:
            yield warning("no-effect", message, key, fix=["env.eval_data=null"])
        else:
            yield warning("no-effect", f"{message} A built-in data set has its own held-out part.", key)
    for one, both, prompts in () if run.evaluates_only else data.overlaps:
        of_set = f" of {one.name}" if one.name else ""
        message = (
            f"{both:,} of the {prompts:,} held-out prompts{of_set} are trained on too, "
            "so eval_reward flatters the model."
        )
        keys, fix = ("env.eval_data", "env.train_data"), ["env.eval_data=null"]
        yield warning("held-out-is-trained-on", message, *keys, fix=fix, otherwise="files that do not overlap")
    if data.held_out:
        source = env.train_data if isinstance(env.train_data, str) else "env.train_data"
        message = f"{data.eval_rows:,} of the {data.train_rows + data.eval_rows:,} rows of {source} are held out."
        yield note("held-out", f"{message} env.eval_data=FILE trains on all of them.", "env.eval_data")
    for scan in dict.fromkeys(one.scan for one in data.sets):
        yield from _check_rows(scan)


def _check_rows(scan: Scan) -> Iterator[Finding]:
    key, template = scan.source.key, scan.source.columns.template
    if scan.total:
        message = f"{scan.total}, looks like a spreadsheet's total, and is read as a problem. Remove it if it is none."
        yield warning("total-row", message, key)
    if re.search(r"\\n(?![a-z])", template or ""):
        message = (
            f"The prompt template of {key} has \\n as two characters, which the model will see. "
            'Type a real line break, or write the template in a YAML file, in "double quotes".'
        )
        yield warning("not-filled-in", message, "env.prompt_template")
    filled = (templates.PROMPT, *scan.chosen.in_template)
    if left := [f"{{{name}}}" for name in templates.names_in(template) if name not in filled]:
        message = (
            f"In the prompt template of {key}, {' and '.join(left)} stays as it is written. Only the name of a column "
            "is filled in, and never an answer's or a solution's."
        )
        yield warning("not-filled-in", message, "env.prompt_template")


def _check_rewards(run: Run, probe: EnvProbe) -> Iterator[Finding]:
    for number, code in enumerate(probe.rewards(run)):
        if not code.is_built_in:
            yield from probe.cached(check_source, code.files[0].path, code.function, "env.reward", _is_here(run))
            yield from _check_imports(run, code, run.env.rewards[number][1])


def _check_agents(run: Run, probe: EnvProbe) -> Iterator[Finding]:
    for keys, code in zip(run.env.agents, probe.agents(run), strict=True):
        for entry in code.entries:
            yield from probe.cached(check_source, entry.file.path, entry.name, code.key, _is_here(run))
        yield from _check_imports(run, code, keys.include)


def _is_here(run: Run) -> bool:
    return run.backend.python is None


def _check_imports(run: Run, code: RewardCode | AgentCode, included: Sequence[str]) -> Iterator[Finding]:
    # The trial misses an import in a branch that it does not take, or under `except ImportError`.
    main, left_out = code.files[0].path, code.imports.left_out
    if left_out and str(main.parent) not in search_path(run).split(os.pathsep):
        paths = [*map(Path, included), *left_out]
        include = list(map(relative_path, paths))
        message = (
            f"{main.name} imports {', '.join(path.name for path in left_out)} from its folder, but runs from a copy "
            "that has only env.include."
        )
        yield warning("not-included", message, "env.include", fix=[assignment("env.include", include)])
