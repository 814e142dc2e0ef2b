"""What to do after a report: add the seeds that would settle it, and export the best checkpoint."""

from __future__ import annotations

import contextlib
import itertools
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from rlrun.config.overrides import assignment
from rlrun.findings import RlrunError, relative_path
from rlrun.report.results import LoadedRun
from rlrun.report.variants import Variant
from rlrun.report.verdict import Verdict
from rlrun.store.checkpoints import choose_checkpoint
from rlrun.store.folder import RunFolder
from rlrun.store.layout import RECORD_FILE


class Checkpoint(NamedTuple):
    """A saved step of one run, and its held-out reward."""

    run: LoadedRun
    step: int
    eval_reward: float

    @property
    def command(self) -> str:
        return shlex.join(["rlrun", "export", f"{relative_path(self.run.path)}@{self.step}", f"models/{self.run.id}"])


def best_checkpoint(variant: Variant) -> Checkpoint | None:
    found = []
    for run in variant.runs:
        with contextlib.suppress(RlrunError, OSError, KeyError):
            folder = RunFolder(run.path)
            step = choose_checkpoint(folder, folder.read(), "best", None).step
            found.append(Checkpoint(run, step, run.curves["eval_reward"][step]))
    return max(found, key=lambda one: (one.eval_reward, one.step), default=None)


def seed_commands(ranked: Sequence[Variant], verdict: Verdict) -> list[str]:
    """Return a command for each contender that lacks seeds. They get the same ones, and join their sweeps."""
    taken = {run.seed for index in verdict.seeds for run in ranked[index].runs}
    commands = []
    for index, needed in verdict.seeds.items():
        variant = ranked[index]
        unused = itertools.chain(sorted(taken - {run.seed for run in variant.runs}), itertools.count(max(taken) + 1))
        if seeds := list(itertools.islice(unused, max(needed - len(variant.scores), 0))):
            folder = variant.runs[0].path
            settings = [f"run.seed={_listed(seeds)}", assignment("run.root", relative_path(folder.parent))]
            commands.append(shlex.join(["train", "--from", relative_path(folder / RECORD_FILE), "-m", *settings]))
    return commands


def _listed(seeds: Sequence[int]) -> str:
    is_a_range = len(seeds) > 3 and seeds[-1] - seeds[0] == len(seeds) - 1
    return f"range({seeds[0]},{seeds[-1] + 1})" if is_a_range else ",".join(map(str, seeds))
