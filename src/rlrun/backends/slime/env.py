"""Envs on slime: the adapters of a portable one, and a native one's prompt files and graders (rollout/rm_hub)."""

from __future__ import annotations

import codecs
import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rlrun.backends import checks
from rlrun.backends.data import too_few_prompts
from rlrun.backends.mapping import data_need, eval_interval
from rlrun.backends.slime import metrics, translate
from rlrun.backends.slime.metrics import EVALUATION_HOOK, STEP_HOOK
from rlrun.backends.slime.versions import is_recorded, key_of, version_of
from rlrun.config.overrides import format_value, removal
from rlrun.config.schema import Run
from rlrun.envs.files import BadDataError, Row, read_json_lines, read_rows
from rlrun.envs.layout import ENV_FOLDER
from rlrun.findings import Finding, Level, did_you_mean, error, finding, needs, note, shell_words, warning
from rlrun.probe.needs import Need

ADAPTER_FOLDER = Path(__file__).with_name("adapter")
SUFFIXES = (".jsonl", ".parquet")
_SLICE = re.compile(r"@\[-?\d*:-?\d*\]$")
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
_UNDOING_EPISODES = ("group-rm", "use-rollout-routing-replay", translate.ROLLOUT_FUNCTION)


def adapter_files(run: Run) -> dict[str, Path]:
    modules = {
        translate.REWARD_MODULE: run.env.is_portable,
        translate.GENERATOR_MODULE: run.has_several_eval_temperatures,
        translate.EPISODE_MODULE: bool(run.env.agents),
        metrics.EVALUATION_MODULE: metrics.records_evaluations(run),
        metrics.SAMPLE_MODULE: metrics.needs_sample_log(run),
        translate.CRITIC_MODULE: translate.keeps_critic(run),
        metrics.RATE_MODULE: metrics.records_rates(run),
    }
    names = (f"{module}.py" for module, is_used in modules.items() if is_used)
    return {f"{ENV_FOLDER}/{name}": ADAPTER_FOLDER / name for name in names}


def why_not_episodes(run: Run) -> str | None:
    if taken := next(filter(run.native_args.get, _UNDOING_EPISODES), None):
        return f"they do not work with {key_of(taken)}"
    return None if version_of(run).has(STEP_HOOK) else f"this slime has no --{STEP_HOOK}"


def data_needs(run: Run) -> Iterator[Need]:
    evaluates = eval_interval(run) and (run.env.eval_data or not translate.has_native_eval_data(run))
    keys = ("env.train_data", "env.eval_data") if evaluates else ("env.train_data",)
    for key in keys:
        yield data_need(run, key, "rows in slime's layout")
        if path := run.value(key):
            yield _prompt_file(run, key, path)


def _prompt_file(run: Run, key: str, path: str) -> PromptFile:
    native, is_eval = run.native_args, key == "env.eval_data"
    if not is_recorded(run) or "data-source-path" in native:
        return PromptFile(key, path)  # Its reader is not the one that rlrun knows.
    makes_chats = native.get("apply-chat-template") or native.get("multimodal-keys")
    return PromptFile(
        key,
        path,
        tuple(_row_fields(run, is_eval=is_eval)),
        least_rows=1 if is_eval or run.evaluates_only else run.algorithm.prompts_per_step,
        untemplated_model=None if makes_chats else run.model.path,
    )


def _row_fields(run: Run, *, is_eval: bool) -> Iterator[tuple[str, str]]:
    for name in ("input-key", "label-key"):
        named_by = f"eval-{name}" if is_eval and f"eval-{name}" in run.native_args else name
        if field := run.native_args.get(named_by):
            yield key_of(named_by), str(field)


@dataclass(frozen=True)
class PromptFile:
    """A need: a file that slime can read whole.

    Its utils/data.py skips a bad line with only a print, and meets a missing field once the GPUs are taken.
    """

    key: str
    path: str
    fields: tuple[tuple[str, str], ...] = ()
    """The fields that every row must have, each after the native key that names it. The prompt's is first."""
    least_rows: int = 1
    untemplated_model: str | None = None
    """The model's folder, if slime takes the prompts as they are."""

    def check(self, *, use_network: bool) -> Finding | None:
        subject = f"{self.key} is {self.path}"
        if not os.path.exists(self.path):
            return self._check_slice(subject)  # Otherwise its SitePath reports that.
        if not (os.path.isfile(self.path) and self.path.endswith(SUFFIXES)):
            return error("bad-data", f"{subject}, but slime reads only a {' or '.join(SUFFIXES)} file.", self.key)
        try:
            return self._check_rows(subject) or self._check_byte_order_mark(subject)
        except ImportError:  # Only the extra `data` reads Parquet; slime's own interpreter has what it takes.
            return None
        except BadDataError as problem:
            return error("bad-data", f"{self.path}{problem}.", self.key)
        except OSError as problem:
            return needs("missing-path", f"{subject}, which cannot be read: {problem.strerror}.", self.key)

    def _check_slice(self, subject: str) -> Finding | None:
        whole = _SLICE.sub("", self.path)
        if whole == self.path:
            return None
        message = f"{subject}, but rlrun identifies a run by its files, and so takes no slice of one."
        fix = [f"{self.key}={format_value(whole)}"]
        return error("bad-data", message, self.key, fix=fix, otherwise="save those rows as a file of their own")

    def _placed_rows(self) -> Iterator[tuple[str, Row]]:
        if self.path.endswith(".jsonl"):
            return read_json_lines(Path(self.path))
        # All rows of a table have the same fields.
        return islice(read_rows(Path(self.path), any), self.least_rows)

    def _check_rows(self, subject: str) -> Finding | None:
        total, wants_chats = 0, self._model_has_processor()
        for place, row in self._placed_rows():
            total += 1
            if fault := self._check_fields(place, row):
                return fault
            if wants_chats and not isinstance(row[self.fields[0][1]], list):
                return self._not_a_chat(place)
        if not total:
            return error("bad-data", f"{subject}, which has no rows. Write one JSON object a line.", self.key)
        if total < self.least_rows:  # rollout/data_source.py would repeat prompts, and an epoch has no rollout.
            return too_few_prompts("warning", self.key, self.path, total, self.least_rows)
        return None

    def _check_fields(self, place: str, row: Row) -> Finding | None:
        for named_by, field in self.fields:
            if field not in row:
                hint = did_you_mean(field, row, f"{named_by}=")
                if not hint and any(isinstance(value, dict) for value in row.values()):
                    hint = " slime reads no nested field, but with env.reward, env.answer_column can name one."
                message = f"{self.path}, {place}, has no field {field}. Add it, or name another with {named_by}=FIELD."
                return error("bad-data", message + hint, self.key, named_by)
        return None

    def _model_has_processor(self) -> bool:
        folder = self.untemplated_model
        return bool(folder and self.fields) and os.path.isfile(f"{folder}/preprocessor_config.json")

    def _not_a_chat(self, place: str) -> Finding:
        key = "native.slime.apply-chat-template"
        message = (
            f"{self.path}, {place}, has a prompt of plain text, but for a model that also takes images slime needs a "
            "list of messages."
        )
        return error("bad-data", message, self.key, key, fix=[f"{key}=true"])

    def _check_byte_order_mark(self, subject: str) -> Finding | None:
        if not self.path.endswith(".jsonl"):
            return None
        with open(self.path, "rb") as file:
            for number, line in enumerate(file, 1):
                if line.startswith(codecs.BOM_UTF8):
                    message = (
                        f"{subject}, which has a byte order mark, so slime skips line {number}. Save it without one."
                    )
                    return warning("byte-order-mark", message, self.key)
        return None


def check(run: Run) -> Iterator[Finding]:
    native = run.native_args
    if run.env.is_portable:
        yield from _portable_env(run)
    else:
        yield from checks.check_native_graders(run, checks.OVERLONG_KEYS, "slime's own graders")
        if native.get("custom-rm-path"):
            yield from _overruled_grader(run)
        elif not translate.has_custom_generator(run):
            yield from _native_grader(run)
    # sglang_rollout.py, eval_rollout
    if native.get("group-rm") and eval_interval(run) and translate.evaluates_with_slimes_rollout(run):
        key = key_of("group-rm")
        message = "With --group-rm, slime fails at its first evaluation."
        fix = removal(key) if run.evaluates_only else "run.eval_every=null"
        otherwise = "" if run.evaluates_only else shell_words([removal(key)])
        yield error("conflict", message, key, "run.eval_every", fix=[fix], otherwise=otherwise)


def _portable_env(run: Run) -> Iterator[Finding]:
    native, because = run.native_args, f"With env.reward={run.env.reward}, rlrun writes slime's rows and grades them"
    for name, (wanted, instead) in _EXPECTED_BY_THE_ADAPTER.items():
        if native.get(name) != wanted:
            also = f" {instead} names your own column." if instead else ""
            message = f"{because}.{also}"
            yield error("conflict", message, key_of(name), "env.reward", fix=[f"{key_of(name)}={format_value(wanted)}"])
    for name in filter(native.get, _UNDOING_THE_ADAPTER):
        message = f"{because}, so {key_of(name)} cannot apply."
        fix = [removal(key_of(name))]
        yield error("conflict", message, key_of(name), "env.reward", fix=fix, otherwise="env.reward=null")
    for name in filter(native.get, (translate.GENERATOR, translate.ROLLOUT_FUNCTION)):
        message = (
            f"slime calls env.reward only for samples that {native[name]} leaves without a reward, and their label is "
            "rlrun's record of the row, not the answer. It may grade its own samples."
        )
        yield warning("reward-may-be-skipped", message, key_of(name), "env.reward", fix=["env.reward=null"])
    for name in filter(native.get, (STEP_HOOK, EVALUATION_HOOK, translate.ROLLOUT_FUNCTION)):
        yield from checks.check_step_hook(run, key_of(name))
    if not version_of(run).has(STEP_HOOK):
        yield from checks.check_step_hook(run, "backend.checkout", f"a slime that has no --{STEP_HOOK}")


def _overruled_grader(run: Run) -> Iterator[Finding]:
    native, key, field = run.native_args, key_of("rm-type"), key_of("reward-key")
    if native.get("rm-type") == "dapo" and native.get("reward-key"):
        message = (
            f"{native['custom-rm-path']} replaces the grader dapo, but slime still takes the field "
            f"{native['reward-key']} of what it returns, and fails on a plain number."
        )
        fix, otherwise = [removal(key), removal(field)], f"only {shell_words([removal(key)])} if it returns a dict"
        yield warning("reward-may-be-misread", message, field, key_of("custom-rm-path"), fix=fix, otherwise=otherwise)


def _native_grader(run: Run) -> Iterator[Finding]:
    native, key, field = run.native_args, key_of("rm-type"), key_of("reward-key")
    rm_type = str(native.get("rm-type") or "")
    grader, table = rm_type.removeprefix("boxed_"), version_of(run).table()
    graders = table.choices("@graders") or GRADERS
    if not grader:
        message = (
            f"env={run.env.name} gives slime no reward. It may be one of slime's graders, a function that "
            f"{key_of('custom-rm-path')} names, or env.reward."
        )
        # An experiment that comes from another framework has left its grader there. It plans, and does not launch.
        level: Level = "needs" if run.native.keys() - {run.backend.name} else "error"
        yield finding(level, "no-reward", message, key, fix=[f"{key}=math"], otherwise="env.reward=FILE.py:FUNCTION")
    elif grader not in graders:
        usual = "dapo" if native.get("reward-key") else "math"
        nearest = next(iter(difflib.get_close_matches(grader, graders, n=1)), usual)
        message = f"{key} is {rm_type}, but {table.title} has only {', '.join(graders)}, and fails at the first reward."
        fix = [f"{key}={rm_type.removesuffix(grader)}{nearest}"]
        if is_recorded(run):
            yield error("bad-value", message, key, fix=fix)
        else:
            yield note("unverified-value", message, key, fix=fix)
    elif grader not in GRADERS:
        return  # It is a fork's own.
    elif rm_type in ("boxed_math", "boxed_dapo"):
        message = (
            f"{key}={rm_type} takes the answer out of its box, and the grader {grader} then looks for a marked one, so "
            "every response would be wrong."
        )
        yield error("reward-always-zero", message, key, fix=[f"{key}={grader}"])
    elif grader == "dapo" and not native.get("reward-key"):
        message = "The grader dapo returns a dict, and slime needs a number."
        yield error("conflict", message, field, fix=[f"{field}=score"])
    elif grader not in ("dapo", "remote_rm") and native.get("reward-key"):
        message = f"The grader {grader} returns a number, which has no field {native['reward-key']}."
        yield error("conflict", message, field, key, fix=[removal(field)])
    elif grader == "remote_rm" and not native.get("rm-url"):
        message = f"The grader remote_rm has no address to post to. Add {key_of('rm-url')}=URL."
        yield error("missing-value", message, key_of("rm-url"), key)
    elif grader == "deepscaler":
        yield from _thinking(run, is_boxed=rm_type != grader)
    if grader in GRADERS and grader not in ("random", "remote_rm", "ifbench") and not native.get("label-key"):
        message = f"The grader {grader} compares with a label, and slime reads none."
        yield error("missing-value", message, key_of("label-key"), key, fix=[f"{key_of('label-key')}=label"])


def _thinking(run: Run, *, is_boxed: bool) -> Iterator[Finding]:
    # https://github.com/THUDM/slime/pull/2219
    shape, key = run.model.architecture, key_of("rm-type")
    template = str(run.native_args.get("apply-chat-template-kwargs", "")).replace(" ", "")
    if is_boxed:
        reason = "boxed_ cuts that off"
    elif '"enable_thinking":false' in template or run.rollout.template_kwargs.get("enable_thinking") is False:
        reason = "the chat template turns thinking off"
    elif shape and shape.family not in THINKING_FAMILIES:
        reason = f"a model of the family {shape.family} writes none unless it was tuned to"
    else:
        return
    message = (
        f"The grader deepscaler gives 0 to any response without </think> or ###Response, and {reason}. Every reward "
        "would be 0."
    )
    yield warning("reward-always-zero", message, key, fix=[f"{key}=math"])
