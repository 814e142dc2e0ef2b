"""Real run folders with made-up metrics."""

import json

from rlrun.runtime.state import State, write_state
from rlrun.store.freeze import freeze
from tests.helpers import TINY, plan


def plant(*overrides, score=None, base=TINY, steps=4):
    """Freeze a sweep as finished. `score(config)` is each run's last `eval_reward`, reached in a straight line."""
    planned = plan(*base, f"run.steps={steps}", *overrides, multirun=True)
    assert [finding.message for finding in planned.all_findings() if finding.level == "error"] == []
    for run in planned.runs:
        freeze(run.job, fresh=False)
        final = score(run.job.run) if score else 0.5
        rows = [{"step": step, "eval_reward": final * (step / steps), "reward": step / 10} for step in range(steps + 1)]
        rewrite(run.job.directory, rows)
    return [run.job.directory for run in planned.runs]


def rewrite(folder, rows, state="done", reason=None):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_state(folder, State(state, 1, reason))
