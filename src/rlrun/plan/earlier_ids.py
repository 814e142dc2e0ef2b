"""Finding a run that began under an id which the same command no longer gives."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rlrun.backends.base import Backend, Facts
from rlrun.config.compose import Composed
from rlrun.envs.layout import ENV_FOLDER
from rlrun.envs.reward_code import file_digest
from rlrun.findings import Finding, warning
from rlrun.plan.identity import restated_defaults, run_id
from rlrun.runtime.state import read_state
from rlrun.runtime.submission import read_submission
from rlrun.store.layout import CODE_FOLDER


def identify(composed: Composed, backend: Backend, facts: Facts, *, fresh: bool) -> tuple[str, Facts]:
    """The id, and the facts with the version of a built-in reward that the run began with."""
    run, before_site = composed.run, composed.before_site
    identity = run_id(run, backend, facts, before_site)
    versions = [facts, *_earlier_rewards(facts)]
    spellings = [False, True] if restated_defaults(run, backend) else [False]
    if fresh or len(versions) == len(spellings) == 1 or os.path.exists(Path(run.run.root, identity)):
        return identity, facts
    for candidate in versions:
        for as_spelt in spellings:
            folder = Path(run.run.root, run_id(run, backend, candidate, before_site, as_spelt=as_spelt))
            has_begun = os.path.isdir(folder) and (read_state(folder).attempt or read_submission(folder))
            if has_begun and (begun := facts if candidate is facts else _with_frozen_reward(candidate, folder)):
                return folder.name, begun
    return identity, facts


def check(reward: str | None, newest: Facts, begun: Facts) -> Iterator[Finding]:
    if begun is not newest:
        message = (
            f"This run keeps the earlier version of the reward {reward} that it began with, whose scores do not "
            "compare with today's. --fresh trains it anew with today's, under another id."
        )
        yield warning("earlier-grader", message, "env.reward")


def _earlier_rewards(facts: Facts) -> Iterator[Facts]:
    if (env := facts.env) is None:
        return
    for version in reversed(range(1, env.reward.version)):
        earlier = replace(env, reward=replace(env.reward, version=version))
        others = {key: digest for key, digest in facts.digests.items() if key != "env.reward"}
        yield replace(facts, env=earlier, digests=others | earlier.digests)


def _with_frozen_reward(facts: Facts, run_dir: Path) -> Facts | None:
    assert facts.env is not None
    (file,) = facts.env.reward.files
    copy = run_dir / ENV_FOLDER / CODE_FOLDER / file.name
    if not os.path.isfile(copy):
        return None
    reward = replace(facts.env.reward, files=(file._replace(path=copy, digest=file_digest(copy)),))
    return replace(facts, env=replace(facts.env, reward=reward))
