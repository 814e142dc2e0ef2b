"""Where rows come from: shards, globs, lists, saved data sets, a project's folder, and a run's own."""

import json
import os
import shutil
from pathlib import Path

import pytest

from rlrun.envs import remembered, sources
from rlrun.store.freeze import freeze
from tests.helpers import findings, job, the_error, typed, write

ROWS = [{"prompt": f"Say {number}", "answer": str(number)} for number in range(36)]
ENV = ("model=tiny", "env.reward=exact_match")


def save(path, rows=ROWS):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def id_of(source, *overrides):
    return job(*ENV, typed("env.train_data", source), *overrides).id


def test_shards_are_the_file_that_they_were_cut_from():
    for number in range(12):
        save(f"my [data]/part-{number}.jsonl", ROWS[3 * number : 3 * number + 3])
    for name in ("part-12.jsonl", "_SUCCESS", "README.md", "notes.txt", "._part-0.jsonl"):
        write(f"my [data]/{name}", "")
    parts = [f"my [data]/part-{number}.jsonl" for number in range(12)]
    whole = id_of(str(save("whole.jsonl")))
    assert [id_of(one) for one in ("my [data]", "my [data]/part-*.jsonl", parts)] == [whole] * 3
    assert "twice" in the_error(*ENV, "env.train_data=[whole.jsonl,whole.jsonl]").message
    assert "matches no file" in findings(*ENV, "env.train_data=none/*.jsonl", level="needs")[0].message


def test_every_shard_needs_the_columns_that_the_template_names():
    save("a.jsonl", [row | {"hint": "?"} for row in ROWS])
    save("b.jsonl")
    overrides = (*ENV, "env.train_data=[a.jsonl,b.jsonl]", typed("env.prompt_template", "{prompt} {hint}"))
    assert "b.jsonl and the files before it do not all have hint" in the_error(*overrides).message
    assert "has no column context" in the_error(*overrides, typed("env.prompt_template", "{context} {prompt}")).message


@pytest.mark.heavy
def test_and_so_is_a_saved_data_set():
    import datasets

    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk("saved", num_shards=3)
    datasets.load_from_disk("saved").map(lambda row: row)  # This leaves a cache among the shards.
    datasets.DatasetDict(train=rows, test=datasets.Dataset.from_list(ROWS[:2])).save_to_disk("both")
    assert id_of("./saved") == id_of("./both") == id_of("both/train") == id_of(str(save("whole.jsonl")))
    assert job(*ENV, "env.train_data=./both", "env.eval_data=./both").facts.env.data.eval_rows == 2


def test_a_folders_test_rows_are_never_trained_on():
    save("set/data/train-00000-of-00001.jsonl")
    save("set/data/test-00000-of-00001.jsonl", [{"prompt": "Held out", "answer": 0}])
    data = job(*ENV, "env.train_data=./set", "env.eval_data=./set").facts.env.data
    assert (data.train_rows, data.eval_rows) == (36, 1)
    assert "holds several splits" in the_error(*ENV, "env.train_data=set/data/*.jsonl").message
    for name in ("gsm_test", "math_val"):
        save(f"bench/{name}.jsonl")
    assert job(*ENV, "env.train_data=./set", "env.eval_data=./bench").facts.env.data.eval_rows == 72
    save("aime/data/test-00000-of-00001.jsonl")
    assert "holds no training split" in the_error(*ENV, "env.train_data=./aime").message
    assert job(*ENV, "env.train_data=aime/data/*.jsonl").facts.env.data.train_rows == 33
    save("set/data/extra.jsonl")
    assert "holds several splits" in the_error(*ENV, "env.train_data=./set").message
    save("copies/rows.jsonl")
    write("copies/rows.csv", "prompt,answer\na,1")
    assert "*.csv, *.jsonl" in the_error(*ENV, "env.train_data=./copies").message


def test_a_released_run_keeps_its_id():
    save("whole.jsonl")
    assert id_of("whole.jsonl") == "e32d9f99a4e9"  # As the first release gave it, under env=custom.


def test_a_config_files_paths_start_from_its_project(monkeypatch):
    save("project/data/rows.jsonl")
    write("project/reward.py", "def score(response, answer):\n    return 1")
    write("project/conf/env/mine.yaml", "defaults: [custom]\ntrain_data: data/rows.jsonl\nreward: reward.py")
    ids = {job("model=tiny", "env=mine", config_dirs=["project/conf"]).id}
    for folder in ("project", "data"):
        monkeypatch.chdir(folder)
        ids.add(job("model=tiny", "env=mine").id)
    ids.add(job("model=tiny", "env=mine", "env.train_data=rows.jsonl").id)
    assert len(ids) == 1
    Path(".git").mkdir()
    assert the_error("model=tiny", "env=mine").code == "unknown-option"


def test_from_takes_the_rows_from_the_run_once_the_files_are_gone():
    write("data/a.csv", "question,answer\n" + "".join(f"Café {at},{at}.0\n" for at in range(20)))
    Path("data/a.csv").write_bytes(Path("data/a.csv").read_text().encode("utf-16"))
    save("data/b.jsonl")
    save("data/c.jsonl", [{"problem": "?", "solution": 1}])
    write("data/other.py", "def score(response):\n    return 1")
    mix = "env.train_data={a:{data:data/a.csv,encoding:utf-16,weight:3},b:{data:[data/b.jsonl,data/c.jsonl]}}"
    for overrides in (["env.train_data=data/b.jsonl"], [mix, "env.train_data.b.reward=data/other.py"]):
        first = job(*ENV, *overrides)
        freeze(first, fresh=False)
        shutil.copytree(first.directory, first.id)
        os.rename("data", "moved")
        shutil.rmtree("outputs")
        again = job(from_run=first.id)
        assert again.id == first.id
        assert freeze(again, fresh=False) == "ready"
        assert (again.directory / "env/train.jsonl").read_text() == Path(first.id, "env/train.jsonl").read_text()
        os.rename("moved", "data")


def test_unchanged_data_is_read_once(monkeypatch):
    monkeypatch.setattr(remembered, "WORTH_BYTES", 0)
    monkeypatch.setattr(remembered, "SETTLED_SECONDS", 0)
    opened, read_rows = [], sources.read_rows
    monkeypatch.setattr(sources, "read_rows", lambda path, *rest: opened.append(path) or read_rows(path, *rest))
    file = save("rows.jsonl", [*ROWS, {"prompt": "long " * 2000, "answer": 1}])
    first = job(*ENV, "env.train_data=rows.jsonl")
    opened.clear()
    second = job(*ENV, "env.train_data=rows.jsonl")
    assert (second.id, second.facts.too_long, opened) == (first.id, first.facts.too_long, [])
    assert first.facts.too_long.longest == 2000
    assert id_of("rows.jsonl", typed("env.prompt_template", "Q: {prompt}")) != first.id
    status = file.stat()
    file.write_text(file.read_text().replace("Say 7", "Say 8"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert id_of("rows.jsonl") != first.id
