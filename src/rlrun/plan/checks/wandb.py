"""The command of the process that sends a run's metrics to Weights & Biases, and the checks of its settings."""

from __future__ import annotations

import netrc
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rlrun.backends.base import Backend
from rlrun.config.overrides import assignment, format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, warning
from rlrun.probe import extras
from rlrun.probe.needs import Need

_NOT_IN_A_PROJECT = r"[/\\#?%:]"
_LONGEST_PROJECT, _LONGEST_TAG = 128, 64


def companion(run: Run, run_dir: Path) -> list[str]:
    if not run.wandb.project:
        return []
    # A Ray job or a later resume has other variables, and must not upload what was to stay offline.
    offline = [] if run.wandb.mode or _is_online(run) else ["env", f"WANDB_MODE={os.environ['WANDB_MODE']}"]
    # -P keeps the files of the working folder from being imported.
    return [*offline, sys.executable, "-P", "-m", "rlrun.tracking", str(run_dir)]


def needs(run: Run) -> Iterator[Need]:
    if run.wandb.project:
        yield extras.WANDB
        yield _AcceptedNames(run.wandb.project, tuple(run.wandb.tags))
        if _is_online(run) and "wandb" not in " ".join(run.launcher.setup).lower():  # Those lines may log in.
            yield _Login()


def check(run: Run, backend: Backend) -> Iterator[Finding]:
    if run.wandb.project and not backend.writes_metrics:
        message = (
            f"rlrun does not read {backend.title}'s metrics, so the W&B run would have the config and no curves. "
            "Turn on the framework's own W&B logging with its native keys."
        )
        yield warning("no-metrics", message, "wandb.project")


def _is_online(run: Run) -> bool:
    return (run.wandb.mode or os.environ.get("WANDB_MODE")) not in ("offline", "dryrun", "disabled")


@dataclass(frozen=True)
class _AcceptedNames:
    """The need for a project and tags that W&B accepts. It would refuse them only in training, where nobody sees it."""

    project: str
    tags: tuple[str, ...]

    def check(self, *, use_network: bool) -> Finding | None:
        accepted = re.sub(_NOT_IN_A_PROJECT, "-", self.project)[:_LONGEST_PROJECT]
        if accepted != self.project:
            message = (
                f"wandb.project is {format_value(self.project)}, but W&B takes at most {_LONGEST_PROJECT} characters, "
                "and none of / \\ # ? % :. A team goes in wandb.entity."
            )
            return error("bad-value", message, "wandb.project", fix=[assignment("wandb.project", accepted)])
        if long := [tag for tag in self.tags if len(tag) > _LONGEST_TAG]:
            message = (
                f"wandb.tags has {format_value(long[0])}, but W&B takes at most {_LONGEST_TAG} characters. Shorten it."
            )
            return error("bad-value", message, "wandb.tags")
        return None


@dataclass(frozen=True)
class _Login:
    """The need for a W&B key on this machine."""

    def check(self, *, use_network: bool) -> Finding | None:
        if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE") or _has_logged_in():
            return None
        message = (
            "W&B has no key here, so the metrics would only be kept for `wandb sync`. "
            "`wandb login` or WANDB_API_KEY gives it one."
        )
        return warning("no-wandb-login", message, "wandb.mode", fix=["wandb.mode=offline"], otherwise="log in")


def _has_logged_in() -> bool:
    """Look in the netrc file, where `wandb login` keeps its key under the login `user`, whatever the server."""
    try:
        hosts = netrc.netrc(os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")).hosts
    except (OSError, ValueError, netrc.NetrcParseError):
        return False
    return any(login == "user" or "wandb" in host for host, (login, _, _) in hosts.items())
