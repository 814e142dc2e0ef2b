"""What the metrics of a step must be, worked out from its lines in the sample log."""

import itertools
import json
from collections import defaultdict
from statistics import fmean


def logged(folder, split):
    """The samples of each group, by step."""
    steps = defaultdict(lambda: defaultdict(list))
    for file in sorted(folder.glob(f"samples/{split}-*.jsonl")):
        for sample in map(json.loads, file.read_text().splitlines()):
            assert sample["split"] == split
            steps[sample["step"]][sample["group"]].append(sample)
    return {step: list(groups.values()) for step, groups in steps.items()}


def pass_at(k, groups):
    return fmean(
        fmean(any(one["score"] >= 1 for one in some) for some in itertools.combinations(group, k)) for group in groups
    )


def training_metrics(groups):
    samples = [sample for group in groups for sample in group]
    return {
        "reward": fmean(sample["score"] for sample in samples),
        **{f"reward/{part}": fmean(sample["parts"][part] for sample in samples) for part in samples[0]["parts"]},
        **{f"pass@{k}": pass_at(k, groups) for k in (1, 2, len(groups[0]))},
        "samples": len(samples),
        "truncated": fmean(sample["finish"] == "length" for sample in samples),
        "flat_groups": fmean(
            min(one["score"] for one in group) == max(one["score"] for one in group) for group in groups
        ),
    }


def evaluation_metrics(groups):
    samples = [sample for group in groups for sample in group]
    parts = samples[0]["parts"]
    return {
        "eval_reward": fmean(sample["score"] for sample in samples),
        **{f"eval/{samples[0]['source']}/{part}": fmean(sample["parts"][part] for sample in samples) for part in parts},
        f"eval_pass@{len(groups[0])}": pass_at(len(groups[0]), groups),
    }


def differences(folder, rows):
    """Each metric that is not what the log gives."""
    by_step = {row["step"]: row for row in rows}
    expected = [(step, training_metrics(groups)) for step, groups in logged(folder, "train").items()]
    expected += [(step, evaluation_metrics(groups)) for step, groups in logged(folder, "eval").items()]
    found = ((step, name, value, by_step[step].get(name)) for step, row in expected for name, value in row.items())
    return [
        (step, name, value, given) for step, name, value, given in found if given is None or abs(given - value) > 1e-9
    ]
