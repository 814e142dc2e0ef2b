import math
from pathlib import Path

from rlrun.report import load
from tests.report.planting import plant, rewrite


def results(*references):
    return load(references, lambda: Path("outputs").absolute())


def test_a_run_row_has_what_varied_and_the_last_metrics():
    folders = plant("algorithm.group_size=4,8", "run.seed=0,1", score=lambda run: run.algorithm.group_size / 10)
    rows = {row["id"]: row for row in results().run_rows()}
    assert len(rows) == 4
    row = rows[folders[3].name]
    assert row.pop("name").startswith("tiny-copy")
    assert row == {
        "id": folders[3].name,
        "dir": str(folders[3]),
        "state": "done",
        "step": 4,
        "steps": 4,
        "seed": 1,
        "algorithm.group_size": 8,
        "gpu_hours": None,
        "samples": 4 * 16 * 8,
        "eval_reward": 0.8,
        "reward": 0.4,
    }


def test_step_rows_hold_finite_numbers_and_the_later_of_two_lines():
    (folder,) = plant()
    rows = [{"step": 2, "reward": 9, "kl": 9}, {"step": 1, "reward": 1, "kl": 0.5, "loss": math.inf, "note": "x"}]
    rewrite(folder, [*rows, {"step": 2.0, "reward": 2, "kl": math.nan}, {"step": "3"}, {"step": None}, [4]])
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    labels = {"id": folder.name, "name": "tiny-copy", "seed": 0}
    assert results().step_rows() == [
        labels | {"step": 1, "reward": 1, "kl": 0.5},
        labels | {"step": 2, "reward": 2, "kl": None},
    ]


def test_runs_that_were_started_one_by_one_show_what_differs():
    plant("optim.lr=0.1", "run.name=a", "run.eval_every=1")
    plant("optim.lr=0.2", "algorithm.kl_beta=0.5", "run.seed=7")
    columns = results().varied.columns
    assert set(columns) == {"optim.lr", "algorithm.kl_beta"}
    assert sorted(zip(columns["optim.lr"], columns["algorithm.kl_beta"], strict=True)) == [(0.1, 0), (0.2, 0.5)]


def test_a_group_stands_for_the_keys_that_it_sets():
    plant("algorithm=grpo,rloo")
    varied = results().varied
    assert list(varied.columns) == ["algorithm"]
    assert "algorithm.baseline" in varied.followers


def test_a_variable_that_hands_the_seed_on_is_no_setting():
    plant("run.seed=0,1", "+env.variables.SEED='${run.seed}'")
    assert results().varied.columns == {}


def test_a_damaged_folder_hides_no_other():
    first, second, third = plant("run.seed=0,1,2")
    (first / "run.json").write_text("{")
    (second / "metrics.jsonl").unlink()
    (second / "metrics.jsonl").mkdir()
    found = results()
    assert [run.id for run in found.runs] == [third.name]
    assert [(finding.level, finding.code) for finding in found.findings] == [("warning", "damaged-run-folder")] * 2
