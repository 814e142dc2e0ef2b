"""Real run folders with made-up metrics."""

import json

from rlrun.runtime.sample_log import SampleLog
from rlrun.runtime.sample_metrics import Sample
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


def plant_grid(effect, *overrides):
    """Twelve runs whose seeds give 0.49, 0.50 and 0.51; the larger groups add `effect`, and twice that with a KL."""

    def score(run):
        algorithm = run.algorithm
        noise = ((run.run.seed + algorithm.group_size // 4 + (algorithm.kl_beta > 0)) % 3 - 1) / 100
        return 0.5 + noise + effect * (algorithm.group_size == 8) * (1 + (algorithm.kl_beta > 0))

    return plant("algorithm.group_size=4,8", "algorithm.kl_beta=0,0.01", "run.seed=0,1,2", *overrides, score=score)


def rename(folder, name):
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"name": name}))


def plant_samples(*overrides, steps=(1, 2, 3), response="{step} {group} {at}"):
    """A run with three groups of four a step, where the first `group + step - 1` samples pass, and two evaluations."""
    (folder,) = plant("run.save_samples=all", *overrides)

    def groups(step, prompts):
        return [
            [
                Sample(
                    prompt, response.format(step=step, group=group, at=at), float(at < group + step - 1), 3, "stop", "7"
                )
                for at in range(4)
            ]
            for group, prompt in enumerate(prompts)
        ]

    for step in steps:
        SampleLog(folder).add(step, "train", groups(step, ["one", "two", f"Three at {step}"]))
    for step in (0, steps[-1]):
        SampleLog(folder).add(step, "eval", groups(step, ["held a", "held b"]))
    return folder
