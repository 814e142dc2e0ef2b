"""Whether each sample gets a reward: from rlrun's adapter, or from a grader of slime's (rollout/rm_hub)."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import get_close_matches

from rlrun.backends import checks
from rlrun.backends.fixes import removal
from rlrun.backends.mapping import eval_interval
from rlrun.backends.slime import flags
from rlrun.backends.slime.dialects import RECORDED, is_recorded
from rlrun.backends.slime.metrics import EVALUATION_HOOK
from rlrun.backends.slime.native import key_of
from rlrun.backends.slime.portable import STEP_HOOK
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, needs, note, warning

GRADERS = ("math", "dapo", "deepscaler", "f1", "gpqa", "ifbench", "random", "remote_rm")
THINKING_FAMILIES = ("qwen3", "qwen3_moe", "qwen3_5")

_EXPECTED_BY_THE_ADAPTER = {
    "input-key": ("prompt", "env.prompt_column"),
    "label-key": ("label", "env.answer_column"),
    "apply-chat-template": (True, None),
}
"""The values that the converted rows need, and the key that does the job instead."""
_UNDOING_THE_ADAPTER = (
    *("rm-type", "rm-url", "reward-key", "eval-reward-key"),
    *("metadata-key", "eval-input-key", "eval-label-key", "eval-config", "multimodal-keys", "tool-key"),
)


def check(run: Run) -> Iterator[Finding]:
    native = run.native_args
    if run.env.is_portable:
        yield from _portable_env(run)
    else:
        yield from checks.beyond_own_graders(run, checks.OVERLONG_KEYS, "slime's own graders")
        if native.get("custom-rm-path"):
            yield from _overruled_grader(run)
        elif not flags.has_custom_generator(run):
            yield from _own_grader(run)
    # sglang_rollout.py, eval_rollout
    if native.get("group-rm") and eval_interval(run) and flags.evaluates_with_slimes_rollout(run):
        key = key_of("group-rm")
        fix = removal(key) if run.evaluates_only else f"run.eval_every=null or {removal(key)}"
        yield error(
            "conflict", f"With --group-rm, slime fails at its first evaluation. Use {fix}.", key, "run.eval_every"
        )


def _portable_env(run: Run) -> Iterator[Finding]:
    native, because = run.native_args, f"With env.reward={run.env.reward}, rlrun writes slime's rows and grades them"
    for name, (wanted, instead) in _EXPECTED_BY_THE_ADAPTER.items():
        if native.get(name) != wanted:
            also = f" {instead} names your own column." if instead else ""
            message = f"{because}.{also} Use {key_of(name)}={format_value(wanted)}."
            yield error("conflict", message, key_of(name), "env.reward")
    for name in filter(native.get, _UNDOING_THE_ADAPTER):
        message = f"{because}, so {key_of(name)} cannot apply. Add {removal(key_of(name))}, or env.reward=null."
        yield error("conflict", message, key_of(name), "env.reward")
    for name in filter(native.get, (flags.GENERATOR, flags.ROLLOUT_FUNCTION)):
        message = (
            f"slime calls env.reward only for samples that {native[name]} leaves without a reward, and their label is "
            "rlrun's record of the row, not the answer. It may grade its own samples. Use env.reward=null."
        )
        yield warning("reward-may-be-skipped", message, key_of(name), "env.reward")
    for name in filter(native.get, (STEP_HOOK, EVALUATION_HOOK, flags.ROLLOUT_FUNCTION)):
        yield from checks.hides_the_step(run, key_of(name))


def _overruled_grader(run: Run) -> Iterator[Finding]:
    native, key, field = run.native_args, key_of("rm-type"), key_of("reward-key")
    if native.get("rm-type") == "dapo" and native.get("reward-key"):
        message = (
            f"{native['custom-rm-path']} replaces the grader dapo, but slime still takes the field "
            f"{native['reward-key']} of what it returns, and fails on a plain number. "
            f"Add {removal(key)} {removal(field)}, or {removal(key)} if it returns a dict."
        )
        yield warning("reward-may-be-misread", message, field, key_of("custom-rm-path"))


def _own_grader(run: Run) -> Iterator[Finding]:
    native, key, field = run.native_args, key_of("rm-type"), key_of("reward-key")
    given = str(native.get("rm-type") or "")
    grader = given.removeprefix("boxed_")
    if not grader:
        message = (
            f"env={run.env.name} gives slime no reward. It may be one of slime's graders, a function that "
            f"{key_of('custom-rm-path')} names, or env.reward. Add {key}=math or env.reward=FILE.py:FUNCTION."
        )
        # An experiment that comes from another framework has left its grader there. It plans, and does not launch.
        has_moved = run.native.keys() - {run.backend.name}
        yield needs("no-reward", message, key) if has_moved else error("no-reward", message, key)
    elif grader not in GRADERS:
        usual = "dapo" if native.get("reward-key") else "math"
        nearest = next(iter(get_close_matches(grader, GRADERS, n=1)), usual)
        message = (
            f"{key} is {given}, but slime {RECORDED} has only {', '.join(GRADERS)}, and fails at the first reward. "
            f"Try {key}={given.removesuffix(grader)}{nearest}."
        )
        yield error("bad-value", message, key) if is_recorded(run) else note("unverified-value", message, key)
    elif given in ("boxed_math", "boxed_dapo"):
        message = (
            f"{key}={given} takes the answer out of its box, and the grader {grader} then looks for a marked one, so "
            f"every response would be wrong. Use {key}={grader}."
        )
        yield error("reward-always-zero", message, key)
    elif grader == "dapo" and not native.get("reward-key"):
        yield error("conflict", f"The grader dapo returns a dict, and slime needs a number. Add {field}=score.", field)
    elif grader not in ("dapo", "remote_rm") and native.get("reward-key"):
        message = (
            f"The grader {grader} returns a number, which has no field {native['reward-key']}. Add {removal(field)}."
        )
        yield error("conflict", message, field, key)
    elif grader == "remote_rm" and not native.get("rm-url"):
        message = f"The grader remote_rm has no address to post to. Add {key_of('rm-url')}=URL."
        yield error("missing-value", message, key_of("rm-url"), key)
    elif grader == "deepscaler":
        yield from _thinking(run, is_boxed=given != grader)
    if grader in GRADERS and grader not in ("random", "remote_rm", "ifbench") and not native.get("label-key"):
        message = f"The grader {grader} compares with a label, and slime reads none. Add {key_of('label-key')}=label."
        yield error("missing-value", message, key_of("label-key"), key)


def _thinking(run: Run, *, is_boxed: bool) -> Iterator[Finding]:
    """https://github.com/THUDM/slime/pull/2219"""
    shape, key = run.model.architecture, key_of("rm-type")
    template = str(run.native_args.get("apply-chat-template-kwargs", "")).replace(" ", "")
    if is_boxed:
        reason = "boxed_ cuts that off"
    elif '"enable_thinking":false' in template:
        reason = "the chat template turns thinking off"
    elif shape and shape.family not in THINKING_FAMILIES:
        reason = f"a model of the family {shape.family} writes none unless it was tuned to"
    else:
        return
    message = (
        f"The grader deepscaler gives 0 to any response without </think> or ###Response, and {reason}. Every reward "
        f"would be 0. Use {key}=math."
    )
    yield warning("reward-always-zero", message, key)
