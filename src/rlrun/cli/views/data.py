"""A plan's lines on its data: the sets, the columns that were chosen, and the first prompt."""

from __future__ import annotations

import json
from collections.abc import Iterator

from rlrun.backends.base import TooLong
from rlrun.config.schema.env import is_url
from rlrun.envs.data import as_response
from rlrun.envs.scans import Scan
from rlrun.envs.sets import DataSet
from rlrun.findings import count
from rlrun.runtime.secrets import Redactor, secret_values
from rlrun.store.job import Job

PROMPT_SHOWN, ANSWER_SHOWN, COLUMNS_SHOWN = 240, 40, 8


def description(job: Job) -> Iterator[tuple[str, str]]:
    """Describe the data and the rewards, unless both are built in and the env's name says it all."""
    env, long = job.facts.env, job.facts.too_long or TooLong()
    if env is None or (env.is_built_in and not (env.has_users_code or any(one.url for one in env.agents))):
        return
    data, left_out = env.data, len(long.train) + len(long.eval)
    trained, evaluated = data.train_rows - len(long.train), data.eval_rows - len(long.eval)
    rows = f"{count(trained, 'row')} to train on, {evaluated:,} to evaluate"
    rows += f", {left_out:,} too long" if left_out else ""
    yield "data", rows if data.is_named else f"{rows}; {_reward(job, data.train[0])}"
    for one in data.sets:
        scan, label = one.scan, f"  {one.name}" if one.name else ""
        if data.is_named:
            yield label, _set(job, one, one.rows - long.of(one))
        is_new = one.split == "train" or all(scan.chosen != other.scan.chosen for other in data.train)
        if scan.source.files and is_new:
            yield label, ("" if one.split == "train" else "held-out ") + _columns(scan)
        if one.split == "train" and scan.longest_prompt:
            yield label, _first(job, scan)


def _set(job: Job, own: DataSet, rows: int) -> str:
    if own.split == "eval":
        return f"{count(rows, 'row')} to evaluate; {_reward(job, own)}"
    passes = job.facts.steps * job.run.algorithm.prompts_per_step * own.share / max(rows, 1)
    drawn = f"{own.share:.0%} of the prompts, in {passes:,.{0 if passes >= 10 else 2}f} passes"
    return f"{count(rows, 'row')} to train on, {drawn}; {_reward(job, own)}"


def _reward(job: Job, own: DataSet) -> str:
    env, named = job.run.env, {}
    if own.agent is not None:
        agent = env.agents[own.agent]
        named = {"interaction": [agent.interaction]} if agent.interaction else {"tools": list(agent.tools)}
    named |= {} if own.reward is None else {"reward": [env.rewards[own.reward][0]]}
    short = {role: (text if is_url(text) else text.rpartition("/")[2] for text in all_) for role, all_ in named.items()}
    return "; ".join(f"{role} {', '.join(texts)}" for role, texts in short.items())


def _columns(scan: Scan) -> str:
    chosen, files = scan.chosen, len(scan.source.files)
    answer = "its last turn" if chosen.answer in chosen.prompt else chosen.answer or "none"
    roles = [f"prompt = {' + '.join([*chosen.prompt, *chosen.in_template]) or 'none'}", f"answer = {answer}"]
    roles += [f"system turn = {chosen.system}"] if chosen.system else []
    if others := chosen.for_reward:
        more = f" and {len(others) - COLUMNS_SHOWN} more" if len(others) > COLUMNS_SHOWN else ""
        reader = "env" if scan.source.columns.are_the_envs else "reward"
        roles.append(f"only the {reader} sees {', '.join(others[:COLUMNS_SHOWN])}{more}")
    return "columns" + (f", in the first of {files:,} files" if files > 1 else "") + f": {'; '.join(roles)}"


def _first(job: Job, scan: Scan) -> str:
    answer, _, prompt = Redactor(secret_values(job.run.run.secrets).values()).masked_in(json.loads(scan.first))
    shown = f"first prompt: {_quoted(prompt, PROMPT_SHOWN)}"
    return shown if answer is None else f"{shown}, answer {_quoted(as_response(answer), ANSWER_SHOWN)}"


def _quoted(text: str, most: int) -> str:
    """Keep both ends, where a template's parts are."""
    return repr(text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}")
