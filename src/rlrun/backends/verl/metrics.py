"""Where verl reports its metrics, and under which names."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rlrun.backends.mapping import Setting
from rlrun.backends.verl import layout
from rlrun.config.schema import Run
from rlrun.findings import Finding, difference, warning
from rlrun.runtime.feed import Feed

FILE = "verl-metrics.jsonl"
_LOGGERS = "trainer.logger"
_PATH, _ROOT = "VERL_FILE_LOGGER_PATH", "VERL_FILE_LOGGER_ROOT"
_CONSOLE_LINE = r"(?<![\w/])step:(?P<step>\d+) - (?P<values>.*)"


def feeds(run: Run) -> list[Feed]:
    """The file is the dependable one: Ray can lose an actor's last lines of output."""
    names = _names(run)
    file = [Feed(names, file=FILE, ends_step=True)] if _has_file(run) else []
    console = [Feed(names, line=_CONSOLE_LINE, separator=" - ", ends_step=True)] if "console" in _loggers(run) else []
    return file + console


def variables(run: Run, run_dir: Path) -> dict[str, str]:
    return {_PATH: str(run_dir / FILE)} if _has_file(run) else {}


def proposed(run: Run, run_dir: Path) -> Iterator[Setting]:
    yield Setting(_LOGGERS, [*_usual_loggers(run)], ("backend.name",))
    # The workers of a Ray that the user started do not have the run's variables. Ray would expand a `$` here.
    if _has_file(run) and "$" not in str(run_dir):
        yield Setting(f"ray_kwargs.ray_init.runtime_env.env_vars.{_PATH}", str(run_dir / FILE), ("run.root",))


def check(run: Run) -> Iterator[Finding]:
    if not feeds(run):
        key, loggers = f"native.verl.{_LOGGERS}", ",".join(dict.fromkeys([*_loggers(run), *_usual_loggers(run)]))
        message = f"{key} has no logger that rlrun reads, so metrics.jsonl would be missing. Try '{key}=[{loggers}]'."
        yield warning("no-metrics", message, key)
    elif run.overlong_buffer_tokens and not run.evaluates_only:
        message = "On verl the metric `reward` is after the overlong penalty; on the other backends it is before it."
        instead = " `eval_reward` is before it on all of them." if run.env.is_portable else ""
        yield difference("metric-differs", message + instead, "algorithm.overlong_fraction")


def _names(run: Run) -> dict[str, str]:
    # For rlrun's adapter, `acc` is the function's score, and `reward` is that less the overlong penalty.
    evaluated = "acc" if run.env.is_portable else "reward"
    names = {
        "reward": "critic/score/mean",
        "eval_reward": rf"val-(core|aux)/.+/{evaluated}/mean@\d+",
        "kl": "actor/kl_loss" if run.algorithm.kl_beta else "actor/reward_kl_penalty",
        "entropy": "actor/entropy",
        "clip_fraction": "actor/pg_clipfrac",
        "response_tokens": "response_length/mean",
        "loss": "actor/pg_loss" if layout.is_legacy(run) else "actor/loss",
        "grad_norm": "actor/grad_norm",
        "logprob_gap": "rlrun/logprob_gap",
    }
    # 0.4.1 prints three decimals, so any usual learning rate would read 0.
    return names if layout.is_legacy(run) else names | {"lr": "actor/lr"}


def _usual_loggers(run: Run) -> list[str]:
    return ["console"] if layout.is_legacy(run) or _places_its_own_file(run) else ["console", "file"]


def _loggers(run: Run) -> list[str]:
    chosen = run.native_args.get(_LOGGERS, _usual_loggers(run))
    return [str(name) for name in chosen] if isinstance(chosen, list | tuple) else [str(chosen)]


def _has_file(run: Run) -> bool:
    return "file" in _loggers(run) and not layout.is_legacy(run) and not _places_its_own_file(run)


def _places_its_own_file(run: Run) -> bool:
    return any(name.endswith((_PATH, _ROOT)) for name in (*run.variables, *run.native_args))
