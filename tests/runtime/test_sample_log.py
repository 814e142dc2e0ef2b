import json
import math
import os
import random
import stat
import statistics
from pathlib import Path

import pytest

from rlrun.runtime import sample_log, sample_metrics
from rlrun.runtime.metrics import write_rows
from rlrun.runtime.sample_log import SampleLog
from rlrun.runtime.sample_metrics import Sample
from rlrun.store.freeze import freeze
from tests.helpers import TINY, job, the_error, write
from tests.training.sample_log import logged, pass_at

HERE = Path()


def group(*scores, prompt="?", **fields):
    return [Sample(prompt, f"response {at}", score, 2, "stop", **fields) for at, score in enumerate(scores)]


def log_keeping(groups, **spec):
    write(sample_log.SPEC_FILE, json.dumps({"groups": groups, **spec}))
    return SampleLog(HERE)


def test_pass_at_k_is_the_share_of_all_k_samples_with_a_pass(samples):
    rng = random.Random(0)
    for _ in range(samples(50, 1000)):
        size = rng.randint(1, 9)
        groups = [group(*rng.choices([-1, 0, 0.9, 1, 2], k=size)) for _ in range(rng.randint(1, 4))]
        plain = [[{"score": sample.score} for sample in one] for one in groups]
        expected = {f"pass@{k}": pass_at(k, plain) for k in {1, 2, 4, 8, size} if k <= size}
        found = {name: value for name, value in sample_metrics.of_training(groups).items() if "@" in name}
        assert found == pytest.approx(expected)


def test_a_steps_metrics():
    cut_off = [Sample("?", "", 1, 9, "length", parts={"a": 1}), Sample("?", "", 0, 9, "length", parts={"a": 0, "b": 3})]
    row = sample_metrics.of_training([group(0.5, 0.5), cut_off, group(1, 1), group(1, -1)])
    shares = {"samples": 8, "truncated": 0.25, "truncated_pass": 0.5, "flat_groups": 0.5, "pass@1": 0.5, "pass@2": 0.75}
    assert row == {"reward": 0.5, "reward/a": 0.5, "reward/b": 3, **shares}
    assert "flat_groups" not in sample_metrics.of_training([group(1), group(0)])


def test_each_held_out_set_counts_alike():
    small, large = [1, 0], [1, 1, 1, 0]
    row = sample_metrics.of_evaluation(
        [*(group(one, source="a") for one in small), *(group(one, source="b") for one in large)]
    )
    assert (row["eval/a"], row["eval/b"], row["eval_reward"], row["eval/b/pass@1"]) == (0.5, 0.75, 0.625, 0.75)
    variances = (statistics.variance(scores) / len(scores) for scores in (small, large))
    assert row["eval_stderr"] == pytest.approx(math.sqrt(sum(variances)) / 2)


def test_it_keeps_whole_groups_and_as_many_again_for_failures_and_measures_all():
    groups = [group(at, 0, prompt=str(at), failure="raised" if at % 4 == 0 else None) for at in range(40)]
    log = log_keeping(3)
    assert [log.add(step, "train", groups)["reward"] for step in range(1, 21)] == [39 / 4] * 20
    steps = logged(HERE, "train").values()
    assert {(len(kept), *map(len, kept)) for kept in steps} == {(6, *[2] * 6)}
    assert all(sum(bool(one[0]["failure"]) for one in kept) >= 3 for kept in steps)
    assert all(one[0]["group"] == int(one[0]["prompt"]) for kept in steps for one in kept)
    assert len({one[0]["group"] for kept in steps for one in kept}) > 30


def test_with_none_kept_there_are_still_metrics():
    log = log_keeping(0)
    assert (log.add(1, "train", [group(1, 0)])["reward"], log.add(1, "eval", [group(1)])["eval_reward"]) == (0.5, 1)
    assert not Path("samples").exists()


def test_a_held_out_prompt_keeps_its_number_and_its_first_result():
    log, groups = log_keeping(1), [group(0, prompt=prompt) for prompt in "cab"]
    log.add(0, "eval", groups)
    log.add(5, "eval", groups[::-1])
    log.add(5, "eval", [group(1)])
    assert [[one[0]["prompt"] for one in step] for step in logged(HERE, "eval").values()] == [["a", "b", "c"]] * 2


@pytest.mark.parametrize(
    ("saved", "is_scored", "trained", "evaluated"),
    [(0, True, [], []), (2, True, [1, 2], [0, 2]), (2, False, [1, 2], [0])],
)
def test_a_resume_drops_only_what_is_drawn_again(saved, is_scored, trained, evaluated):
    log = log_keeping(None)
    for step in range(5):
        for split in ["train"] * (step > 0) + ["eval"] * (step % 2 == 0):
            log.add(step, split, [group(1, 0)])
    write_rows(HERE, [{"step": saved, **({"eval_reward": 1} if is_scored else {})}])
    sample_log.drop_after(HERE, saved)
    assert (list(logged(HERE, "train")), list(logged(HERE, "eval"))) == (trained, evaluated)


def test_any_text_and_any_number_is_valid_json(samples):
    rng, log = random.Random(0), log_keeping(None)
    texts = ["".join(rng.choices('"\\\n\r\u2028\x85\x00\x1bé😀a', k=8)) for _ in range(samples(100, 2000))]
    log.add(1, "train", [[Sample(text, text, math.inf, 1, "stop", [text], {"part": math.nan})] for text in texts])
    lines = sample_log.path_of(HERE, "train", 1).read_text().splitlines()
    read = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert [(one["prompt"], one["response"], one["answer"]) for one in read] == [(text, text, [text]) for text in texts]
    assert (read[0]["score"], read[0]["parts"]) == ("Infinity", {"part": "NaN"})


def test_secrets_are_masked(monkeypatch):
    monkeypatch.setenv("JUDGE", 'op"en é')
    monkeypatch.setenv("OPENAI_API_KEY", "a1b2c3d4e5f6g7h8")
    text = 'op"en é, a1b2c3d4e5f6g7h8'
    row = log_keeping(1, secrets=["JUDGE"]).add(
        1, "train", [[Sample(text, text, 0, 1, "stop", {"a": [text]}, {text: 2}, text)]]
    )
    (((sample,),),), masked = logged(HERE, "train").values(), "[secret], [secret]"
    assert [sample[name] for name in ("prompt", "response", "failure", "answer")] == [*[masked] * 3, {"a": [masked]}]
    assert (sample["parts"], row[f"reward/{masked}"]) == ({masked: 2}, 2)


def test_the_log_is_no_more_readable_than_the_data():
    rows = write("rows.jsonl", "".join(json.dumps({"prompt": f"{at}", "answer": "1"}) + "\n" for at in range(40)))
    rows.chmod(0o600)
    freeze(frozen := job(*TINY, "env.train_data=rows.jsonl"), fresh=False)
    SampleLog(frozen.directory).add(1, "train", [group(1)])
    assert stat.S_IMODE(os.stat(sample_log.path_of(frozen.directory, "train", 1)).st_mode) & 0o044 == 0


def test_a_log_that_cannot_be_written_stops_nothing(capsys):
    write("samples", "a file is in its place")
    assert log_keeping(1).add(1, "train", [group(1)])["reward"] == 1
    assert "the samples of step 1 were not saved" in capsys.readouterr().err


def test_what_is_kept_is_a_number_or_all_and_is_not_in_the_id():
    assert len({job(*TINY, f"run.save_samples={value}").id for value in (0, 8, "all")}) == 1
    for value in (-1, "some", 1.5, "true", "null"):
        assert "a whole number from 0, or all" in the_error(*TINY, f"run.save_samples={value}").message
