"""Where verl reports its metrics, and under which names."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rlrun.backends.base import Setting
from rlrun.backends.verl import env
from rlrun.backends.verl.versions import native_keys, version_of
from rlrun.config.schema import Run
from rlrun.findings import Finding, difference, warning
from rlrun.runtime.feed import Feed

FILE = "verl-metrics.jsonl"
_LOGGERS = "trainer.logger"
_PATH, _ROOT = "VERL_FILE_LOGGER_PATH", "VERL_FILE_LOGGER_ROOT"
_CONSOLE_LINE = r"(?<![\w/])step:(?P<step>\d+) - (?P<values>.*)"


def feeds(run: Run) -> list[Feed]:
    """List the file first, as the dependable one: Ray can lose an actor's last lines of output."""
    names = _names(run)
    file = [Feed(names, file=FILE, ends_step=True)] if _has_file(run) else []
    console = [Feed(names, line=_CONSOLE_LINE, separator=" - ", ends_step=True)] if "console" in _loggers(run) else []
    return file + console


def variables(run: Run, run_dir: Path) -> dict[str, str]:
    return {_PATH: str(run_dir / FILE)} if _has_file(run) else {}


def default_settings(run: Run, run_dir: Path) -> Iterator[Setting]:
    yield Setting(_LOGGERS, [*_usual_loggers(run)], ("backend.name",))
    # The workers of a Ray that the user started do not have the run's variables. Ray would expand a `$` here.
    if _has_file(run) and "$" not in str(run_dir):
        yield Setting(f"ray_kwargs.ray_init.runtime_env.env_vars.{_PATH}", str(run_dir / FILE), ("run.root",))


def check(run: Run) -> Iterator[Finding]:
    if not feeds(run):
        native, loggers = native_keys(run), dict.fromkeys([*_loggers(run), *_usual_loggers(run)])
        message = f"{native.key(_LOGGERS)} has no logger that rlrun reads, so metrics.jsonl would be missing."
        yield warning("no-metrics", message, native.key(_LOGGERS), fix=[native.assignment(_LOGGERS, [*loggers])])
    elif run.overlong_buffer_tokens and not (run.evaluates_only or env.logs_samples(run)):
        message = "rlrun cannot see this trainer's samples, so the metric `reward` is after the overlong penalty."
        instead = " `eval_reward` is before it." if run.env.is_portable else ""
        yield difference("metric-differs", message + instead, "algorithm.overlong_fraction")


def _names(run: Run) -> dict[str, str]:
    # For rlrun's adapter, `acc` is the function's score, and `reward` is that less the overlong penalty.
    evaluated = "acc" if run.env.is_portable else "reward"
    return {
        **version_of(run).metrics,
        "eval_reward": rf"val-(core|aux)/.+/{evaluated}/mean@\d+|val/test_score/.+",
        "kl": "actor/kl_loss" if run.algorithm.kl_beta else "actor/reward_kl_penalty|critic/kl",
    }


def _usual_loggers(run: Run) -> list[str]:
    return ["console", "file"] if _can_have_file(run) else ["console"]


def _loggers(run: Run) -> list[str]:
    chosen = native_keys(run).get(_LOGGERS, _usual_loggers(run))
    return [str(name) for name in chosen] if isinstance(chosen, list | tuple) else [str(chosen)]


def _has_file(run: Run) -> bool:
    return "file" in _loggers(run) and _can_have_file(run)


def _can_have_file(run: Run) -> bool:
    user_places_it = any(name.endswith((_PATH, _ROOT)) for name in (*run.variables, *run.native_args))
    return version_of(run).has("@file_logger") and not user_places_it
