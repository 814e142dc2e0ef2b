"""An env of data and a reward, as slime's rows and its reward function."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rlrun.backends.mapping import Setting
from rlrun.config.schema import Run
from rlrun.envs.layout import Example, Layout

REWARD_MODULE = "rlrun_slime_reward"
STEP_HOOK = "rollout-all-samples-process-path"
_EVALUATION_LIMIT = "eval-max-prompt-len"


def _row(example: Example) -> dict[str, Any]:
    # slime does not tell a reward function whether it is evaluating.
    return {"prompt": example.messages, "label": example.problem, "metadata": {"split": example.split}}


LAYOUT = Layout("jsonl", _row)


def reward_flags(run: Run) -> Iterator[Setting]:
    if run.env.is_portable:
        yield Setting("custom-rm-path", f"{REWARD_MODULE}.reward", ("env.reward",))
        if STEP_HOOK not in run.native_args:
            yield Setting(STEP_HOOK, f"{REWARD_MODULE}.settle_step", ("env.reward",))
        # Otherwise a response ends in the text of its stop token.
        yield Setting("rollout-skip-special-tokens", True, ("env.reward",))
        # slime's own limit is for training only, and an evaluation must have the rows that it has elsewhere.
        if run.run.eval_every and _EVALUATION_LIMIT not in run.native_args:
            yield Setting(_EVALUATION_LIMIT, run.rollout.max_prompt_tokens, ("rollout.max_prompt_tokens",))
