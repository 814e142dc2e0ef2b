"""A look at data files in verl's own layout, whose faults verl finds only after it has loaded the model."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from rlrun.backends.data import ChatRows
from rlrun.backends.verl import layout, native
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.envs.files import Row
from rlrun.findings import Finding, did_you_mean, error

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


@dataclass(frozen=True, kw_only=True)
class Rows(ChatRows):
    source_column: str
    graded: tuple[str, ...] | None
    """The sources that have a grader; None if the user's code grades them."""
    reward_key: str

    def fault(self, place: str, row: Row) -> Finding | None:
        if fault := super().fault(place, row):
            return fault
        where = f"{self.key} is {self.path}, whose {place}"
        source = row.get(self.source_column)
        if self.graded is None or source in self.graded or str(source).startswith("aime"):
            return None
        message = (
            f"{where} has {self.source_column}={format_value(str(source or ''))}, for which verl has no grader, so it "
            f"would fail on the first rollout.{did_you_mean(str(source), self.graded)} Try env.reward=math, or name a "
            f"function in verl's form with {self.reward_key}."
        )
        return error("no-grader", message, self.key, self.reward_key)


def files(run: Run) -> Iterator[Rows]:
    given, is_legacy = run.native_args, layout.is_legacy(run)
    if run.backend.entrypoint or "data.custom_cls.path" in given:
        return
    # A checkout may have graders that the release has not.
    has_grader = run.backend.checkout or any(name.endswith(_OTHER_GRADERS) for name in given)
    # verl/trainer/ppo/v1/trainer_base.py, fit, divides by the steps of an epoch.
    for key, least in {"env.train_data": run.algorithm.prompts_per_step, "env.eval_data": 1}.items():
        if (path := run.value(key)) and os.path.isfile(path):
            is_scored = key == "env.train_data" or layout.evaluates(run)
            yield Rows(
                "verl",
                key,
                path,
                least,
                prompt_column=str(given.get("data.prompt_key", "prompt")),
                source_column=str(given.get("data.reward_fn_key", "data_source")),
                graded=None if has_grader or not is_scored else _LEGACY_SOURCES if is_legacy else _SOURCES,
                reward_key=native.key(f"{'' if is_legacy else 'reward.'}custom_reward_function.path"),
            )
