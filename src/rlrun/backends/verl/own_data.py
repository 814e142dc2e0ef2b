"""A look at data files in verl's own layout, whose faults verl finds only after it has loaded the model."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rlrun.backends.verl import layout, native
from rlrun.config.overrides import spell
from rlrun.config.schema import Run
from rlrun.envs.files import BadDataError, Row, read_rows
from rlrun.findings import Finding, RlrunError, count, did_you_mean, error, needs

ROWS_READ = 2000
_LEGACY_SOURCES = (
    *("openai/gsm8k", "lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "math_dapo", "hiyouga/geometry3k"),
    *("codecontests", "apps", "codeforces", "taco"),
    *(
        f"numina_{name}"
        for name in ("aops_forum", "synthetic_math", "amc_aime", "synthetic_amc", "cn_k12", "olympiads")
    ),
    *(
        f"searchR1_{name}"
        for name in ("nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle")
    ),
)
_SOURCES = (*_LEGACY_SOURCES, "HuggingFaceH4/MATH-500", "math", "math_dapo_reasoning")
"""verl/utils/reward_score/__init__.py, default_compute_score, which also takes any that starts with `aime`."""
_OTHER_GRADERS = (
    "custom_reward_function.path",
    "reward_model.enable",
    "reward_manager.module.path",
    "loop_config_path",
)


@dataclass(frozen=True)
class Rows:
    key: str
    path: str
    least: int
    prompt_column: str
    source_column: str
    graded: tuple[str, ...] | None
    """The sources that have a grader; None if the user's code grades them."""
    reward_key: str

    def check(self, *, use_network: bool) -> Finding | None:
        try:
            rows = list(islice(read_rows(Path(self.path), lambda _: True), max(self.least, ROWS_READ)))
        except (BadDataError, RlrunError, ImportError):
            return None  # verl's reader is another, and rlrun's may lack pyarrow.
        if fault := next(filter(None, (self._fault(place, row) for place, row in rows)), None):
            return fault
        if not rows:
            return needs("data-format", f"{self.key} is {self.path}, which has no rows.", self.key)
        if len(rows) < self.least:  # verl/trainer/ppo/v1/trainer_base.py, fit, divides by the steps of an epoch.
            fix = f"Try algorithm.prompts_per_step={len(rows)}."
            message = f"verl takes {count(self.least, 'prompt')} at a time, but {self.path} has {len(rows):,}. {fix}"
            return error("too-few-prompts", message, "algorithm.prompts_per_step", self.key)
        return None

    def _fault(self, place: str, row: Row) -> Finding | None:
        where = f"{self.key} is {self.path}, whose {place}"
        if not isinstance(row.get(self.prompt_column), list):
            message = (
                f"{where} has no list of messages as `{self.prompt_column}`, which verl's layout needs. For plain "
                "questions and answers, name a reward, and rlrun converts them. Try env.reward=math."
            )
            return needs("data-format", message, self.key)
        source = row.get(self.source_column)
        if self.graded is None or source in self.graded or str(source).startswith("aime"):
            return None
        message = (
            f"{where} has {self.source_column}={spell(str(source or ''))}, for which verl has no grader, so it would "
            f"fail on the first rollout.{did_you_mean(str(source), self.graded)} Try env.reward=math, or name a "
            f"function in verl's form with {self.reward_key}."
        )
        return error("no-grader", message, self.key, self.reward_key)


def files(run: Run) -> Iterator[Rows]:
    given, is_legacy = run.own_native, layout.is_legacy(run)
    if run.backend.entrypoint or "data.custom_cls.path" in given:
        return
    # A checkout may have graders that the release has not.
    has_grader = run.backend.checkout or any(name.endswith(_OTHER_GRADERS) for name in given)
    for key, least in {"env.train_data": run.algorithm.prompts_per_step, "env.eval_data": 1}.items():
        if (path := run.value(key)) and os.path.isfile(path):
            is_scored = key == "env.train_data" or layout.evaluates(run)
            yield Rows(
                key,
                path,
                least,
                prompt_column=str(given.get("data.prompt_key", "prompt")),
                source_column=str(given.get("data.reward_fn_key", "data_source")),
                graded=None if has_grader or not is_scored else _LEGACY_SOURCES if is_legacy else _SOURCES,
                reward_key=native.key(f"{'' if is_legacy else 'reward.'}custom_reward_function.path"),
            )
