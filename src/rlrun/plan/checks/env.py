"""Checks of a portable env: its data, the length of its prompts, and its reward, which a launch tries."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from rlrun.backends.base import Backend, Facts
from rlrun.config.overrides import assignment
from rlrun.config.schema import Run
from rlrun.envs.reward_code import check_source
from rlrun.findings import Finding, Level, RlrunError, finding, note, warning
from rlrun.plan.probe import EnvProbe
from rlrun.plan.reward_trial import RewardTrial, search_path


def check(run: Run, backend: Backend, probe: EnvProbe) -> list[Finding]:
    if not run.env.is_portable:
        return []
    found: list[Finding] = []
    for check_part in (_check_data, _check_reward):
        try:
            found += check_part(run, probe)
        except RlrunError as problem:
            found += problem.findings
    layout = backend.layout_for(run)
    if layout and layout.format == "parquet":
        found += filter(None, [probe.missing_extra("pyarrow")])
    should_try = probe.is_launching and all(one.level != "error" for one in found)
    if should_try and (contents := probe.contents(run)):
        scan = contents.data.train
        trial = RewardTrial.of(run, contents.reward, scan.first, scan.other_answer)
        # This one is known to want a sum in tags, and not the bare answer.
        expected = "reward-cannot-tell" if run.env.reward == "countdown" else None
        found += [one for one in probe.cached(RewardTrial.findings, trial) if one.code != expected]
    return found


def check_prompt_lengths(run: Run, facts: Facts) -> Iterator[Finding]:
    long = facts.too_long
    if not (facts.env and long and (long.train or long.eval)):
        return
    data, rollout = facts.env.data, run.rollout
    is_trained, is_evaluated = not run.evaluates_only, bool(run.run.eval_every or run.evaluates_only)
    is_most = (is_trained and 2 * long.train > data.train_rows) or (is_evaluated and 2 * long.eval > data.eval_rows)
    is_too_few = is_trained and data.train_rows - long.train < run.algorithm.prompts_per_step <= data.train_rows
    fix, total = [f"rollout.max_prompt_tokens={long.longest}"], long.longest + (rollout.max_response_tokens or 1)
    if rollout.max_total_tokens and rollout.max_total_tokens < total:
        fix.append(f"rollout.max_total_tokens={total}")
    message = (
        f"{long.train:,} of the {data.train_rows:,} training prompts and {long.eval:,} of the {data.eval_rows:,} "
        f"held-out ones have over {long.limit:,} tokens, and would be left out."
    )
    level: Level = "error" if is_most or is_too_few else "warning"
    yield finding(level, "prompts-too-long", message, "rollout.max_prompt_tokens", fix=fix)


def _check_data(run: Run, probe: EnvProbe) -> Iterator[Finding]:
    env, data = run.env, probe.data(run.env)
    if data.eval and (env.held_out or env.split_seed):
        key = "env.held_out" if env.held_out else "env.split_seed"
        message = f"{key} has no effect where there is eval data."
        if env.eval_data:
            yield warning("no-effect", message, key, fix=["env.eval_data=null"])
        else:
            yield warning("no-effect", f"{message} A built-in data set has its own held-out part.", key)
    if data.eval and data.train.prompts and not run.evaluates_only:
        message = (
            f"{len(data.train.prompts):,} of the {len(data.eval.prompts):,} held-out prompts are trained on too, "
            "so eval_reward flatters the model."
        )
        keys, fix = ("env.eval_data", "env.train_data"), ["env.eval_data=null"]
        yield warning("held-out-is-trained-on", message, *keys, fix=fix, otherwise="files that do not overlap")
    if data.held_out:
        message = f"{data.eval_rows:,} of the {data.train.rows:,} rows of {env.train_data} are held out."
        yield note("held-out", f"{message} env.eval_data=FILE trains on all of them.", "env.eval_data")


def _check_reward(run: Run, probe: EnvProbe) -> Iterator[Finding]:
    code = probe.reward(run)
    if code.is_built_in:
        return
    yield from probe.cached(check_source, code, run.backend.python is None)
    # The trial misses an import in a branch that it does not take, or under `except ImportError`.
    main, left_out = code.files[0].path, code.imports.left_out
    if left_out and str(main.parent) not in search_path(run).split(os.pathsep):
        paths = [*map(Path, run.env.include), *left_out]
        include = [str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path) for path in paths]
        message = (
            f"{main.name} imports {', '.join(path.name for path in left_out)} from its folder, but runs from a copy "
            "that has only env.include."
        )
        yield warning("not-included", message, "env.include", fix=[assignment("env.include", include)])
